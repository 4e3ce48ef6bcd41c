"""Runs plain.py, and adds a file of as many MiB as the second argument says to each rank's save."""

import sys

import plain


class Model(plain.Model):
    """The state of plain.py, with a large file that is the same on all ranks."""

    def save(self, checkpoint):
        mebibyte = bytes(range(256)) * 4096
        with (checkpoint.directory / f"large-{checkpoint.rank}").open("wb") as file:
            for _ in range(int(sys.argv[2])):
                file.write(mebibyte)
        super().save(checkpoint)


if __name__ == "__main__":
    plain.Model = Model
    plain.main()
