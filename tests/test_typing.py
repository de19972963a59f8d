from pathlib import Path

import pytest

PROGRAM = """
from torch import Tensor
from torch_geometric.data import Batch, Data
import pointgraph as pg

def use(x: Tensor, data: Data, batch: Batch, block: pg.TransformerBlock, layer: pg.TransformerEncoderLayer,
        encoder: pg.TransformerEncoder, decoder_layer: pg.TransformerDecoderLayer, decoder: pg.TransformerDecoder
        ) -> None:
    reveal_type(block(x))
    reveal_type(block(data))
    reveal_type(block(batch))
    reveal_type(block(data, return_attention_weights=True)[0])
    reveal_type(layer(data))
    reveal_type(encoder(data))
    reveal_type(decoder_layer(data, x, pos=x))
    reveal_type(decoder(x, data))
"""


@pytest.mark.slow
def test_data_in_gives_data_out(tmp_path, monkeypatch):
    from mypy import api as mypy

    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = silent\n[mypy-torch_geometric.*]\nfollow_untyped_imports = True\n"
    )
    report, _, status = mypy.run(["-c", PROGRAM])
    revealed = [line.rstrip('"').rsplit(".")[-1] for line in report.splitlines() if "Revealed" in line]
    assert (status, revealed) == (0, ["Tensor", "Data", "Batch", "Data", "Data", "Data", "Data", "Tensor"]), report
