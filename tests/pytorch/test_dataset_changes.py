"""What a trainer's hook has set on a dataset can be taken back, to load a batch again."""

import pytest
from torch.utils.data import DataLoader

from laststep.torch._trainers.dataset_changes import DatasetChanges


class Images:
    size = 32

    def __init__(self):
        self.flip = False

    def __len__(self):
        return 1


@pytest.mark.parametrize("revert", [DatasetChanges.undo, lambda changes: changes.set_scalars({})])
def test_a_reverted_attribute_has_its_first_value_or_its_classs_default(revert):
    images, changes = Images(), DatasetChanges()
    changes.follow([DataLoader(images)])
    images.size, images.flip = 64, True
    later = changes.scalars()

    revert(changes)
    assert (images.size, images.flip) == (32, False)
    changes.set_scalars(later)
    assert (images.size, images.flip) == (64, True)
