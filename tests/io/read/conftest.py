"""Fixtures that read one file through `@file`."""

import pytest

import neurodl


@pytest.fixture
def read_file(tmp_path):
    """`read_file("a: i32", content, ", header = true")` writes `content` and returns the relation read from it."""

    def read_file(columns, content, options="", name="data.csv", **keywords):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        program = f'@file("{path}"{options}) type r({columns})'
        return neurodl.compile(program, **keywords).run()["r"]

    return read_file


@pytest.fixture
def get_read_error(read_file):
    """Like `read_file`, but expects an error and returns its message."""

    def get_read_error(*arguments, **keywords):
        with pytest.raises(neurodl.Error) as caught:
            read_file(*arguments, **keywords)
        assert caught.value.exit_status == 1
        return str(caught.value)

    return get_read_error
