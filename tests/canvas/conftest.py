import pytest


@pytest.fixture
def n(site):
    """Makes a signature whose link, effect and result all bear one name."""

    def make(name, task="node", **kwargs):
        made = getattr(site.tasks, task).s(name=name, **kwargs)
        return made.set(ckpt_name=name) if task == "node" and not name.startswith("lone") else made

    return make
