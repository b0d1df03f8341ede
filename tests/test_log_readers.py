import csv
import io
import math
import pickle

import numpy as np
import pytest

from fastslope.logs import LogError, read_log
from tests.log_files import TEXT_WRITERS, WRITERS, event_file, npy

for module in ("polars", "jiter", "google.protobuf", "google_crc32c"):
    pytest.importorskip(module)

NAN, INF = math.nan, math.inf
STEPS = list(range(10, 410, 10))
LOSSES = np.random.default_rng(0).uniform(0.1, 3, len(STEPS)).astype("f4").tolist()


def read(content, column=None):
    return read_log(io.BytesIO(content if isinstance(content, bytes) else content.encode()), column)


def written(name, steps=STEPS, losses=LOSSES):
    if name == "events":
        pytest.importorskip("tensorboard")
    return WRITERS[name](steps, losses)


def test_real_logs_match_their_sources(logs, curves):
    with open(logs / "SOURCES.tsv") as file:
        sources = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    ambiguous = set()
    for source in sources:
        path = logs / source["file"]
        try:
            log = read_log(path)
        except LogError as error:
            column = source["loss_key"].split(" (")[0].rstrip(":")
            assert repr(column) in str(error)
            ambiguous.add(path.name.split("_")[0])
            log = read_log(path, column)
        finite = log.losses[np.isfinite(log.losses)]
        assert len(finite) == int(source["n_finite"]), path.name
        assert (finite[0], finite[-1]) == (float(source["first_loss"]), float(source["last_loss"]))
        np.testing.assert_array_equal(finite, curves[path.stem])
    assert ambiguous == {"wandb", "pix2pix", "deepxde"}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_keeps_values_steps_and_restarts(name):
    steps, losses = [0, 1, 2, 1, 2, 3], [3.5, NAN, -1.25, INF, 0.0, 2.0**-20]
    log = read(written(name, steps, losses))
    np.testing.assert_array_equal(log.losses, losses)
    if name in (".npy", "one number a line"):
        assert (log.steps.tolist(), log.restarts) == ([1, 2, 3, 4, 5, 6], ())
    else:
        assert (log.steps.tolist(), log.restarts) == (steps, (3,))


CHANGES = {
    "mark": lambda data: b"\xef\xbb\xbf" + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "blank rows": lambda data: b"\n" + data.replace(b"\n", b"\n\n"),
    "title": lambda data: b"Loss log\n" + data,
    "title with numbers": lambda data: b"Run 7, 2024-05-01, lr=0.1\n\n" + data,
    "capitals": bytes.upper,
    "no last break": bytes.rstrip,
    "twice the header": lambda data: data + data.split(b"\n")[0] * (b"tep" in data[:20]) + b"\n",
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", TEXT_WRITERS)
def test_changes_of_form_give_the_clean_result(name, change):
    clean, log = read(written(name)), read(CHANGES[change](written(name)))
    assert log.losses.tolist() == LOSSES
    assert log.steps.tolist() == clean.steps.tolist()


@pytest.mark.parametrize("name", [name for name in TEXT_WRITERS if "CSV" in name])
def test_semicolons_with_decimal_commas(name):
    log = read(written(name).replace(b",", b";").replace(b".", b","))
    assert (log.losses.tolist(), log.steps.tolist()) == (LOSSES, STEPS)


@pytest.mark.parametrize("name", [*TEXT_WRITERS, "events"])
def test_a_cut_last_line_is_dropped_or_holds_its_loss(name):
    whole, shorter = written(name), written(name, STEPS[:-1], LOSSES[:-1])
    half = read(whole[: (len(shorter) + len(whole)) // 2])
    assert half.losses.tolist() == LOSSES[:-1]
    assert "half-written" in half.notes[0]
    for end in range(len(shorter), len(whole)):
        losses = read(whole[:end]).losses
        assert losses[: len(LOSSES) - 1].tolist() == LOSSES[:-1]
        assert losses[len(LOSSES) - 1 :].tolist() in ([], [pytest.approx(LOSSES[-1], abs=1e-10)])


@pytest.mark.parametrize(
    ("content", "losses"),
    [
        ("step,loss\n" + "1,0.5000\n" * 6 + "2,0.41", [0.5] * 6),
        ("4.5e-04\n4.4e-04\n4.3e-04\n4.2", [4.5e-4, 4.4e-4, 4.3e-4]),
        ("loss,step\n0.5,1000\n0.4,1001\n0.3,10", [0.5, 0.4]),
        ("step,loss\n1,0.5\n2,0.4\n3,na", [0.5, 0.4]),
        ("step,loss\n1,0.5\n2,0.4\n3,nan", [0.5, 0.4, NAN]),
        ("```\nstep,loss\n1,0.5\n2,0.4\n```\n", [0.5, 0.4]),
        ("1,0.5\n2,NA\n3,0.4\n", [0.5, 0.4]),
        ("loss: 0.5\nloss: 0.4\n█".encode()[:-1], [0.5, 0.4]),
        ("1/2 - loss: 0.25WARNING:slow\n2/2 - loss: 0.125\n", [0.25, 0.125]),
        ("0.75\n0.25\n0.5", [0.75, 0.25, 0.5]),
        ("loss\n1,5\n0,25\n0,125\n", [1.5, 0.25, 0.125]),
        ("1,5\n0,25\n0,125\n", [1.5, 0.25, 0.125]),
        ("step;loss\n1;1.234,5\n2;1,234\n", [1234.5, 1.234]),
        ('step,loss\n1,"1,234.5"\n2,999.5\n', [1234.5, 999.5]),
        ("step, loss\n1, 0.5\n2, NA\n# paused\n,\n3, −0.25\n", [0.5, -0.25]),
        ('step,note,loss\n1,"a, b\nc",0.5\n2,,0.25\n', [0.5, 0.25]),
        ('step,loss\n1,"tensor(0.5, grad_fn=<Mean>)"\n2,tensor(0.25)\n', [0.5, 0.25]),
        ("step,loss,lr\n1,tensor([0.5], grad_fn=<Mean>),1\n2,np.float32(2),1\n", [0.5, 2]),
        ("loss: tf.Tensor(0.5, shape=(), dtype=float32)\nloss: Array(2.0)\n", [0.5, 2]),
        ("step,loss\n,(nats)\n1,0.5\n2,0.25\n", [0.5, 0.25]),
        ("step,loss\n3,0.1\n2,0.2\n1,0.3\n", [0.3, 0.2, 0.1]),
        (",0\n0,0.5\n1,0.25\n", [0.5, 0.25]),
        ("# step loss\n1 0.5\n2 0.25\n", [0.5, 0.25]),
        ("  epoch   loss   time\n  1   0.5   0:01\n  2   0.25   0:02\n", [0.5, 0.25]),
        ("| step | loss |\n|---|---|\n| 1 | 0.5 |\n| 2 | 0.25 |\n", [0.5, 0.25]),
        ("Epoch: 1\n0.5\n0.25\nEpoch: 2\n0.125\n", [0.5, 0.25, 0.125]),
        ("step,tag,value\n1,loss,0.5\n1,acc,0.9\n2,loss,0.25\n", [0.5, 0.25]),
        ("epoch,phase,loss\n1,train,0.5\n1,val,0.9\n2,train,0.25\n", [0.5, 0.25]),
        ('{"mode": "train", "loss": 0.5}\n{"mode": "val", "loss": 0.9}\n', [0.5]),
        ('{"step": 1, "train": {"loss": 0.5}, "val": {"loss": 9}}\n' * 2, [0.5, 0.5]),
        ('{"config": {"lr": 1}}\n{"loss": "NaN"}\n{"loss": null}\n{"loss": 2}\n', [NAN, 2]),
        ('{"loss": [0.5, 0.25], "val_loss": [1, 2]}', [0.5, 0.25]),
        ("[0.5, 0.25]", [0.5, 0.25]),
        ("epoch 1 iter 1 loss: 0.5\nepoch 1 iter 2 loss: 0.25\nepoch 1 loss: 0.375\n", [0.5, 0.25]),
        ("loss = 0.0\nstep:1 loss:0.5\nstep:2 loss:0.25\n", [0.5, 0.25]),
        ("step,loss\n1,9\n2,8\n3,7\n", [9, 8, 7]),
        ('Run {7}\n{\n "log_history": [\n  {"loss": 0.5}\n ]\n}\n{\n "lo', [0.5]),
        ('Run 7\n{"log_history": [{"loss": 0.5}]}\n', [0.5]),
        ('{"log_history": [\n{"loss": 0.5},\n{"loss": 0.25}]}', [0.5, 0.25]),
        ('{"loss": 0.5, "lr": [0.1, 0.2]}\n{"loss": 0.25, "lr": [0.1, 0.2]}', [0.5, 0.25]),
        ('{\n "lr": 0.1\n}\nloss: 0.5\nloss: 0.25\n', [0.5, 0.25]),
        ("step,loss\n1,0.5\nResumed from step 1\n2,0.25\nDone\n", [0.5, 0.25]),
        ("[[1700000000.5, 1, 0.5], [1700000001.5, 2, 0.25]]", [0.5, 0.25]),
        ("{'loss': 0.5, 'lr': 0.1}\n{'eval_loss': 9}\n{'loss': '0.25'}\n", [0.5, 0.25]),
        ("train loss: 0.5, val loss: 0.9\ntrain loss: 0.25, val loss: 0.8\n", [0.5, 0.25]),
        ("Train: loss=0.5 | Val: loss=0.9\n", [0.5]),
        ("[train] step 1 loss: 0.5\n[valid] step 1 loss: 0.9\n", [0.5]),
        ("Epoch(train) [1][5/9] loss: 0.5\nEpoch(val) [1][9/9] loss: 0.9\n", [0.5]),
        ("Train Epoch: 1 [0/600 (0%)]\tLoss: 0.5\nTest set: Average loss: 0.9\n", [0.5]),
        ("phase=train loss=0.5\nphase=val loss=0.9\n", [0.5]),
        ("step 0: train loss 4.2, val loss 4.3\n" + "iter 0: loss 4.1, time 9ms\n" * 2, [4.1] * 2),
        ("setting,value\nlr,0.1\n\nstep,loss\n1,0.5\n2,0.25\n", [0.5, 0.25]),
        ("0.5\nresumed\n0.25\n0.125\n", [0.5, 0.25, 0.125]),
        ("iteration 1/ 9 | lm loss: 1.05E+01 | loss scale: 4096.0 |\n", [10.5]),
        ("\x1b[31mstep:  1  \x1b[32mloss:  8.25\x1b[0m\n", [8.25]),
        ("1/2 - loss: 0.5\b\b\b\r2/2 - loss: 0.25 - val_loss: 0.9\n", [0.5, 0.25]),
        ("é→ loss: tensor(0.5, device='cuda:0')\nloss: tensor(nan)\n", [0.5, NAN]),
        ("12:00:01,5 INFO loss=0.5,acc=0.9\n12:00:02,7 INFO loss=0.25,acc=0.9\n", [0.5, 0.25]),
        ("[1, 2000] loss: 0.5\n[1, 4000] loss: 0.25\n", [0.5, 0.25]),
    ],
)
def test_spellings(content, losses):
    np.testing.assert_array_equal(read(content).losses, losses)


@pytest.mark.parametrize(
    ("header", "chosen"),
    [
        ("val_loss,loss", "loss"),
        ("Loss/test,Loss/train", "Loss/train"),
        ("validLoss,trainLoss", "trainLoss"),
        ("loss_scale,lm loss", "lm loss"),
        ("loss_cls,total_loss", "total_loss"),
        ("nll_loss_epoch,nll_loss_step", "nll_loss_step"),
        ("accuracy,val_loss", "val_loss"),
    ],
)
def test_the_obvious_loss_is_chosen(header, chosen):
    log = read(f"step,{header}\n1,9,0.5\n2,8,0.25\n")
    assert (log.column, log.losses.tolist()) == (chosen, [0.5, 0.25])


def test_a_named_column():
    assert read("step,loss,Acc\n1,9,0.5\n", "acc").losses.tolist() == [0.5]
    assert read("1 9 0.5\n2 8 0.25\n", "3").losses.tolist() == [0.5, 0.25]
    assert read('{"loss": 9, "acc": 0.5}\n{"loss": 8}\n', "acc").losses.tolist() == [0.5]
    assert read("loss1: 9\nloss2: 0.5\nloss1: 8\n", "loss2").losses.tolist() == [0.5]
    assert read("step,^.*$,*\n1,9,0.5\n", "^.*$").losses.tolist() == [9]
    with pytest.raises(LogError, match=r"no column 'los'.*'step', 'loss'"):
        read("step,loss\n1,9\n", "los")


def test_steps_within_epochs_are_not_restarts():
    rows = [(1, 1), (1, 2), (2, 1), (2, 2), (1, 1), (1, 2)]
    assert read("".join(f"epoch: {e}, iter: {i}, loss: 1\n" for e, i in rows)).restarts == (4,)
    blocks = "".join(f"Epoch {e}\nbatch 1 loss: 1\nbatch 2 loss: 1\n" for e in (1, 2, 3))
    assert read(blocks).restarts == ()


def test_rates_and_durations_are_not_steps():
    for name in ("tokens/s", "ms/step", "time per iteration"):
        log = read("".join(f"loss: 1 | {name}: {value}\n" for value in (30, 20, 40)))
        assert (log.step_column, log.restarts) == (None, ())


def test_grouped_steps():
    assert read("step;loss\n1.000;1,5\n2.000;1,4\n").steps.tolist() == [1000, 2000]
    assert read("step;loss\n999;1,5\n1.000;1,4\n").steps.tolist() == [999, 1000]
    assert read("step: 999 loss: 2\nstep: 1,000 loss: 1\n").steps.tolist() == [999, 1000]
    assert read("epoch,loss\n0.125,2\n1.125,1\n").steps.tolist() == [0.125, 1.125]


@pytest.mark.parametrize("name", WRITERS)
def test_logs_of_many_batches(name):
    steps = list(range(1, 20_001))
    log = read(written(name, steps, LOSSES * 500))
    assert (log.losses.tolist(), log.steps.tolist()) == (LOSSES * 500, steps)


def test_a_name_for_every_row():
    content = "".join(f'{{"loss_{row}": {row}}}\n' for row in range(5000))
    assert read(content, "loss_4321").losses.tolist() == [4321]
    with pytest.raises(LogError, match="and 4,960 more"):
        read(content)


def test_a_column_that_starts_late_in_a_long_log():
    early = '{"step": 1, "lr": 0.1}\n' * 30_000
    assert read(early + '{"loss": 0.5}\n').losses.tolist() == [0.5]
    with pytest.raises(LogError, match="line 30,001"):
        read(early + '{"loss": 0.{"loss": 1}\n{"loss": 1}\n')


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("Iteration 1, loss = 2\noutput: loss = 3\n" * 2, r"'loss', 'loss \(from line 2\)'"),
        ("Nothing to see.\n", "no losses"),
        ("step,loss\n", "no losses"),
        ("step,g_loss,d_loss\n1,2,3\n", "'g_loss', 'd_loss'"),
        ("step,loss,loss\n1,2,3\n", r"'loss', 'loss \(2\)'"),
        ("step,accuracy\n1,0.5\n2,0.6\n", "--column from 'accuracy'"),
        ("accuracy\n0.5\n0.6\n", "--column from 'accuracy'"),
        ("0.5 0.6\n0.4 0.7\n", "'column 1', 'column 2'"),
        ("step,seed,loss\n" + "1,0,2\n1,1,3\n" * 3, "'seed 0 - loss', 'seed 1 - loss'"),
        ("step,loss\n1,0.5\n\n2,oops\n", "line 4: 'oops' in 'loss' is not a number"),
        ("step,loss\n1,0.5\n2,0,4\n", "line 3 has more than 2 cells"),
        ("step,loss\n1,0.5\nloss,step\n0.4,2\n", "line 3"),
        ("step,loss\n1,0.5\n2,0.4\nMean,0.45\n", "line 4"),
        ("step\tloss\n1\t1,234\n2\t1,100\n", "decimal comma or a thousands separator"),
        ("step;loss\n1;0,5\n2;0.4\n", "line 3.*has a point"),
        ("1,5\n2,4\n3,3\n", "add a header"),
        ("1,#DIV/0!\n2,0.5\n3,0.4\n", "line 1 is not a row of 2 numbers"),
        ("step,loss\n1,0.5\n# café\n".encode("latin-1"), r"not UTF-8 text \(near byte 21\)"),
        ("0.5\n0.4x\n0.3\n", "line 2"),
        ("1 0.5\n2\n3 0.3\n", "line 2"),
        ("loss: 0.5\nloss: 12k\n", "line 2: '12k'"),
        ('{"loss": true}\n{"loss": 1}\n', "line 1: 'True'"),
        ('{\n"log_history": [{"loss": 1},\n{"lo', "unfinished JSON"),
        ("step,loss\n" + "2,1\n1,1\n" * 20, "out of order"),
        ("step,loss\n1,0.5\n".encode("utf-16"), "UTF-8"),
        (npy([], [[1.0, 2.0, 3.0]] * 2), r"shape \(2, 3\)"),
        (npy([], [1j]), "not real numbers"),
        (npy([], LOSSES)[:-5], "cannot read"),
    ],
)
def test_refusals_give_the_cause(content, cause):
    with pytest.raises(LogError, match=cause):
        read(content)


def test_pickles_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    for content in (npy([], [Trap()]), pickle.dumps(Trap())):
        with pytest.raises(LogError):
            read(content)
    assert not list(tmp_path.iterdir())


def test_event_files_from_tensorboards_own_writer(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.summary import Writer

    writer = Writer(str(tmp_path))
    for step, loss in enumerate(LOSSES):
        writer.add_scalar("accuracy", 0.5, step)
        writer.add_scalar("epoch_loss", loss, step)
    writer.close()
    log = read_log(next(tmp_path.iterdir()))
    assert (log.losses.tolist(), log.steps.tolist()) == (LOSSES, list(range(len(LOSSES))))


def test_event_files_with_every_kind_of_value():
    event = pytest.importorskip("tensorboard.compat.proto.event_pb2").Event
    values = [
        {"simple_value": 0.0},
        {"tensor": {"dtype": 1, "float_val": [1.0]}},
        {"tensor": {"dtype": 2, "double_val": [2.0]}},
        {"tensor": {"dtype": 1, "tensor_content": np.float32(3).tobytes()}},
        {"tensor": {"dtype": 2, "tensor_content": np.float64(4).tobytes()}},
    ]
    others = [
        {"tag": "loss/image", "image": {"encoded_image_string": b"\xff\x00\xff"}},
        {"tag": "loss/pair", "tensor": {"dtype": 1, "tensor_content": bytes(8)}},
        {"tag": "loss/list", "tensor": {"dtype": 1, "float_val": [1, 2]}},
    ]
    data = event_file(
        event(step=step, summary={"value": [*others, {"tag": "loss", **value}]}).SerializeToString()
        for step, value in enumerate(values)
    )
    log = read(data)
    assert log.losses.tolist() == log.steps.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(LogError, match=r"candidates are 'step', 'loss'$"):
        read(data, "loss/pair")


def test_damage_to_an_event_file_is_noticed():
    data = written("events", STEPS[:3], LOSSES[:3])
    size = len(data) // 3
    for index in range(len(data)):
        if index > size and 8 <= index % size < 12:
            continue  # the checksum of a length that is itself intact
        with pytest.raises(LogError):
            read(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])


def test_sources_that_are_not_logs():
    with pytest.raises(TypeError, match="path or a binary file"):
        read_log(io.StringIO("1\n"))
    with pytest.raises(TypeError, match="column"):
        read_log(io.BytesIO(b"1\n"), 1)


@pytest.mark.parametrize("heading", ["Validation", "=== Evaluation results ==="])
def test_a_bare_loss_under_a_held_out_heading_is_another_series(heading):
    text = "".join(f"loss: {3 - i}.5\nloss: {3 - i}.25\n{heading}\n  loss: 9.0\n" for i in range(2))
    assert read_log(io.BytesIO(text.encode())).losses.tolist() == [3.5, 3.25, 2.5, 2.25]
    assert read_log(io.BytesIO(text.encode()), "validation loss").losses.tolist() == [9, 9]
