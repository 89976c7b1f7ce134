import pytest

import nodeele
from support import make_system_outputs

SOURCES, REFERENCES, OUTPUTS = make_system_outputs(20)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{text}</s>", "special tokens"),
        ("<pad> {text}", "special tokens"),
        ("deu_Latn {text}", "language tags"),
        ("{text} ||| {text}", "several fields"),
        ("['{text}']", "list or dict"),
        ("[{{'translation_text': '{text}'}}]", "list or dict"),
        ("{number}. {text}", "line numbers"),
        ('"{text}"', "quotation marks"),
    ],
)
def test_wrapper_is_rejected_unless_source_has_it(template, expected):
    def wrap_lines(lines):
        return [template.format(text=text, number=n) for n, text in enumerate(lines, start=1)]

    wrapped = {name: wrap_lines(lines) for name, lines in OUTPUTS.items()}
    for references, outputs in (wrap_lines(REFERENCES), OUTPUTS), (REFERENCES, wrapped):
        with pytest.raises(nodeele.InputError, match=expected):
            nodeele.compare(SOURCES, references, outputs)
    assert nodeele.compare(wrap_lines(SOURCES), wrap_lines(REFERENCES), wrapped).systems == list(
        OUTPUTS
    )
