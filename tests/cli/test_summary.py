"""The summary can be read with no table of its words."""

import pytest

from tensordrift.reports import text
from tensordrift.vocabulary import Evidence, Kind, Status


@pytest.mark.parametrize(("words", "said"), [(Status, text._STATUSES), (Evidence, text._EVIDENCE), (Kind, text._KINDS)])
def test_every_stored_word_is_put_in_plain_words(words, said):
    assert set(said) == set(words)
