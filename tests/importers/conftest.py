import pytest

import labkit


@pytest.fixture
def load_log(tmp_path):
    """Loads a log with these lines."""

    def load_log(*lines, name="train.log", end="\n"):
        (tmp_path / name).write_text("\n".join(lines) + end, "utf-8")
        return labkit.load(tmp_path / name)

    return load_log
