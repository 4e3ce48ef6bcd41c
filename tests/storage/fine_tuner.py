"""`trainer.py` with a state that can load its weights alone."""

import trainer


class Model(trainer.Model):
    def load_weights(self, checkpoint):
        trainer.note("weights", url=checkpoint.url)
        self.state = (checkpoint.directory / f"state-{checkpoint.rank}").read_text()


if __name__ == "__main__":
    trainer.Model = Model
    trainer.main()
