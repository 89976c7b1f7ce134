import pytest

import nodeele
from nodeele import InputError
from support import make_pairs_table


def test_list_cell_is_rejected_only_in_used_column():
    table = make_pairs_table(4).assign(reference=[["r", "q"]] * 4, tags=[{"x"}] * 4)[2:]
    with pytest.raises(InputError, match="row 2: reference is a list"):
        nodeele.read_corpus(table)
    assert len(nodeele.read_corpus(table.assign(reference="r"))) == 2
