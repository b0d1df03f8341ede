"""Writes one series of losses in each format that the command reads."""

import io
import json
import struct

import numpy as np


def lines(template, header=""):
    def write(steps, losses):
        rows = (template.format(step=s, loss=y) + "\n" for s, y in zip(steps, losses, strict=True))
        return (header + "".join(rows)).encode()

    return write


def records(steps, losses):
    return [
        {"epoch": s / 1000, "grad_norm": 1.25, "learning_rate": 3e-4, "loss": y, "step": s}
        for s, y in zip(steps, losses, strict=True)
    ]


def json_lines(steps, losses):
    return "".join(json.dumps(record) + "\n" for record in records(steps, losses)).encode()


def trainer_state(steps, losses):
    history = [*records(steps, losses), {"step": steps[-1], "train_loss": 9.0}]
    return json.dumps({"global_step": steps[-1], "log_history": history}, indent=2).encode()


def npy(steps, losses):
    file = io.BytesIO()
    np.save(file, np.array(losses))
    return file.getvalue()


def event_file(payloads):
    from google_crc32c import value

    def checked(data):
        crc = value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(data))) + checked(data) for data in payloads)


def events(steps, losses):
    from tensorboard.compat.proto.event_pb2 import Event

    event = Event(wall_time=1.7e9, summary={"value": [{"tag": "train/loss"}]})

    def payload(step, loss):
        event.step, event.summary.value[0].simple_value = step, loss
        return event.SerializeToString()

    return event_file(map(payload, steps, losses))


TEXT_WRITERS = {
    "CSV": lines("{step},0.0003,{loss}", "step,lr,loss\n"),
    "TSV": lines("{step}\t{loss}\t0.5", "step\tloss\taccuracy\n"),
    "Lightning CSV": lines("0,{step},,{loss},", "epoch,step,loss_epoch,loss_step,val_loss\n"),
    "W&B CSV": lines(
        '"{step}","{loss}","0","9"', '"Step","a - loss","a - loss__MIN","a - loss__MAX"\n'
    ),
    "TensorBoard CSV": lines("1700000000.25,{step},{loss}", "Wall time,Step,Value\n"),
    "JSON Lines": json_lines,
    "one number a line": lines("{loss}"),
    "pairs": lines("{step} {loss}"),
    "name:value": lines("s:{step} trl:{loss} lr:0.000300 norm:1.25"),
    "name=value": lines("2024-05-01 12:00:00,123 INFO step={step} lr=3e-04 loss={loss}"),
}
WRITERS = {**TEXT_WRITERS, "trainer_state.json": trainer_state, ".npy": npy, "events": events}
