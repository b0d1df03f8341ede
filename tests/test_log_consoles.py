"""Logs in the shapes that trainers print them, with their settings, summaries and validation."""

import io
import json

import numpy as np
import pytest

from fastslope.logs import LogError, read_log

for module in ("polars", "jiter", "google.protobuf", "google_crc32c"):
    pytest.importorskip(module)

EPOCHS, BATCHES = 4, 15
STEPS = list(range(10, 10 * EPOCHS * BATCHES + 1, 10))
NOISE = np.random.default_rng(0).uniform(0, 0.1, len(STEPS))
LOSSES = (np.geomspace(12, 0.5, len(STEPS)) + NOISE).round(4).tolist()
CLOCK = "2024-05-{day:02} 12:{i:02}:07,123"

SETTINGS = """\
Namespace(batch_size=64, epochs=4, lr=0.001, loss='ce', max_steps=600, warmup_steps=10)
  loss_scale ...................... None
model = dict(
    loss_cls=dict(type='CrossEntropyLoss', use_sigmoid=False, loss_weight=1.0),
    mean=[
        123.675,
        116.28,
    ],
    strides=[4, 8, 16, 32], shape [3, 224]
number of parameters: 10.65M
"""
CLOSING = "Training finished in 0:10:03\nBest epoch: 2\nwandb: train/loss 3.2\nwandb: iter 5\n"

# A line for each step, what is printed before and after each epoch, and whether steps count on.
TRAINERS = {
    "nanoGPT": (
        "iter {s}: loss {y}, time 98.1ms, mfu 3.10%",
        "step {s}: train loss 4.5, val loss 4.6\nsaving checkpoint to out",
        "",
        True,
    ),
    "nanoGPT speedrun": (
        "step:{s}/600 train_loss:{y} train_time:{s}3ms step_avg:nanms",
        "",
        "step:{s}/600 val_loss:3.9 train_time:4ms step_avg:141.2ms",
        True,
    ),
    "llm.c": (
        "step {s:4}/600 | loss {y} (+nanz)| norm 1.2 (-0.3z)| lr 6.00e-04 | 300.1 ms | 9 tok/s",
        "",
        "val loss 3.5",
        True,
    ),
    "mmengine by epoch": (
        "05/{day:02} 14:{i:02}:11 - mmengine - INFO - Epoch(train)  [{e}][{b:3}/15]  lr: 1.0e-01  "
        "eta: {eta}  time: 0.01  memory: 214  loss: {y}  loss_cls: 0.2  loss_bbox: 0.3",
        "",
        "05/01 14:00:11 - mmengine - INFO - Epoch(val) [{e}][9/9]  loss: 7.0  accuracy/top1: 50.1",
        False,
    ),
    "mmengine by iteration": (
        "2024/05/01 14:{i:02}:11 - mmengine - INFO - Iter(train) [{s:5}/600]  base_lr: 1.0e-01 "
        "eta: {eta}  loss: {y}  decode.loss_ce: 0.2  aux.loss_ce: 0.1",
        "",
        "2024/05/01 14:00:11 - mmengine - INFO - Iter(val) [ 50/500]  eta: 0:00:10  time: 0.1",
        True,
    ),
    "detectron2": (
        "[05/{day:02} 10:{i:02}:00 d2.utils.events]:  eta: {eta}  iter: {s}  total_loss: {y}  "
        "loss_cls: 0.6  loss_box_reg: 0.2  time: 0.4  lr: 0.0001  max_mem: 2000M",
        "",
        "",
        True,
    ),
    "fairseq JSON": (
        CLOCK + ' | INFO | train_inner | {{"epoch": {e}, "update": 0.{i:02}, "loss": "{y}", '
        '"nll_loss": "2.5", "num_updates": "{s}", "gnorm": "1.2", "loss_scale": "4"}}',
        CLOCK + " | INFO | fairseq.trainer | begin training epoch {e}",
        CLOCK + ' | INFO | valid | {{"epoch": {e}, "valid_loss": "4.1", "valid_best_loss": "4"}}\n'
        '12:00 | INFO | train | {{"epoch": {e}, "train_loss": "4.0", "train_num_updates": "{s}"}}',
        True,
    ),
    "fairseq": (
        CLOCK + " | INFO | train_inner | epoch {e:03}:  {b:4} / 15 loss={y}, num_updates={s}",
        "",
        CLOCK + " | INFO | valid | epoch {e:03} | valid on 'valid' subset | loss 2.0 | ppl 4\n"
        "12:00 | INFO | train | epoch {e:03} | loss 3.0 | ppl 8.1 | num_updates {s}",
        True,
    ),
    "Megatron": (
        "{rank}:  [2025-08-01 09:{i:02}:44] iteration {s:8}/     600 | consumed samples: {s}0 | "
        "elapsed time per iteration (s): 7 | global batch size: 128 | lm loss: {y:.6E} | "
        "loss scale: 1.0 | grad norm: 35.5 | number of nan iterations:   0 |",
        "",
        " validation loss at iteration {s} | lm loss value: 7.0E+00 | lm loss PPL: 1.1E+03 |",
        True,
    ),
    "timm": (
        "Train: {e} [{b:4}/15 ({b:3}%)]  Loss: {y} (6.86)  Time: 9.5s,   13.37/s  LR: 1.0e-05",
        "",
        "Test: [   0/30]  Time: 6.5 (6.5)  Loss:   6.7 ( 6.7)  Acc@1:   0.0 (  0.0)\n" * 20,
        False,
    ),
    "DeiT": (
        "Epoch: [{e}]  [{b:4}/15]  eta: {eta}  lr: 0.00001  loss: {y} (2.8)  max mem: 5800",
        "",
        "Averaged stats: lr: 0.00001  loss: 2.7 (2.8)\n* Acc@1 1.0 Acc@5 5.0 loss 6.0\n"
        '{{"train_lr": 0.1, "train_loss": 2.8, "test_loss": 6.0, "epoch": {e}}}',
        False,
    ),
    "Swin": (
        "[" + CLOCK + " swin](main.py 221): INFO Train: [{e}/300][{b}/15]\teta {eta} lr 0.001\t"
        "loss {y} (6.9)\tgrad_norm 1.2 (inf)\tloss_scale 65536.0 (65536.0)",
        "",
        "[" + CLOCK + " swin](main.py 269): INFO Test: [0/49]\tTime 3.1 (3.1)\tLoss 6.3 (6.3)",
        False,
    ),
    "ImageNet example": (
        "Epoch: [{e}][{b:3}/15]\tTime  0.3 ( 0.3)\tLoss {y:.5e} (6.9e+00)\tAcc@1   0.3 (  0.1)",
        "",
        "Test: [ 1/49]\tTime  1.0 ( 1.0)\tLoss 6.9e+00 (6.9e+00)",
        False,
    ),
    "MNIST example": (
        "Train Epoch: {e} [{b}00/60000 ({b}%)]\tLoss: {y}",
        "",
        "\nTest set: Average loss: 0.04, Accuracy: 9800/10000 (98%)\n",
        False,
    ),
    "quickstart": (
        "loss: {y}  [{b:3}00/60000]",
        "Epoch {e}\n-------------------------------",
        "Test Error: \n Accuracy: 44.8%, Avg loss: 2.1 \n",
        False,
    ),
    "CIFAR tutorial": ("[{e}, {b:3}00] loss: {y}", "", "", False),
    "epoch in a footer": ("batch {b} loss: {y}", "", "Epoch {e} took 3 seconds", False),
    "no epoch at all": ("[{b}/15] loss: {y}", "", "", False),
    "unmarked summary": (
        "Epoch {e} step {s} loss: {y} lr: 0.1",
        "",
        "Epoch {e} step {s} finished, loss: 9.9 acc: 0.5",
        True,
    ),
    "an occasional field": ("step {s} loss: {y}{extra}", "", "", True),
    "a score beside the loss": ("loss: {y} correct {score}/64", "", "", False),
    "a line for the step": ("Iteration {s}\n  loss = {y}\n  lr = 0.1", "", "", True),
    "Trainer": (
        "\r {b}%|█▏   | {s}/600 [00:10<01:00,  9.1it/s]{gap}"
        "{{'loss': {y}, 'grad_norm': 1.5, 'learning_rate': 5e-05, 'epoch': 0.{i:02}}}",
        "",
        "{{'eval_loss': 2.1, 'eval_runtime': 3.0, 'epoch': {e}.0}}",
        False,
    ),
    "Caffe": (
        "I0411 17:{i:02}:31.7 437 solver.cpp:218] Iteration {s} (10.5 iter/s, 18.8s/200 iters), "
        "loss = {y}\nI0411 17:00:31.7 437 solver.cpp:237]     Train net output #0: loss = 0.7 "
        "(* 1 = 0.7 loss)\nI0411 17:00:31.7 437 sgd_solver.cpp:105] Iteration {s}, lr = 0.01",
        "",
        "I0411 17:00:31.7 437 solver.cpp:397]     Test net output #1: loss = 0.8 (* 1 = 0.8 loss)",
        True,
    ),
    "Darknet": ("{s}: 0.9, {y} avg loss, 0.001000 rate, 3.9 seconds, 9049 images", "", "", True),
    "printed twice": (
        "INFO:tf:step {s}: loss = {y}\nI01 a.py:5] step {s}: loss = {y}",
        "",
        "",
        True,
    ),
    "validation first": ("iter {s} Val Acc: 0.9, Loss: 0.3\niter {s} Loss: {y}", "", "", True),
    "sections": ("Epoch {s}\nLoss: {y}\nValidation\nAccuracy: 0.4\nLoss: 0.3", "", "", True),
    "names of files": ("Epoch {s}\n{file}.png loss: {y}", "", "", True),
    "Keras guide": ("Training loss (for one batch) at step {s}: {y}\nSeen: 64", "", "", True),
    "a sentence": ("After step {s} the loss is {y}.", "", "", True),
    "Estimator": (
        "INFO:tensorflow:global_step/sec: 9.1\nINFO:tensorflow:loss = {y}, step = {s} (1.2 sec)",
        "",
        "INFO:tensorflow:Saving dict for global step {s}: global_step = {s}, loss = 3.3",
        True,
    ),
    "icefall": (
        CLOCK + " INFO [train.py:8] (0/4) Epoch {e}, batch {b}, loss[loss={y}, ctc_loss=0.3, over "
        "71.0 frames. ], tot_loss[loss=0.9, ctc_loss=0.3, over 9.0 frames. ], batch size: 17",
        "",
        "",
        False,
    ),
    "LightGBM": ("[{s}]\ttraining's binary_logloss: {y}\tvalid_1's auc: 0.9", "", "", True),
    "XGBoost": ("[{s}]\ttrain-rmse:{y}\teval-rmse:0.9", "", "", True),
    "CatBoost": ("{s}:\tlearn: {y}\ttest: 0.6\tbest: 0.6 ({s})\ttotal: 50ms", "", "", True),
    "Stable-Baselines3": (
        "-----------\n| time/       |      |\n|    total_timesteps | {s}  |\n| train/  |  |\n"
        "|    entropy_loss | -0.6 |\n|    loss   | {y}  |\n|    value_loss | 50.1 |\n---------",
        "",
        "",
        True,
    ),
    "a table among remarks": (
        "  {s:5}   {y:8}   0.91   0:01:02",
        "\n  Step   Training Loss   Valid Acc   Time\n  ----   ---",
        "Saved the model at step {s}",
        True,
    ),
    "torchtune": (
        "Step {s} | loss:{y} lr:2.9e-06 tokens_per_second_per_gpu:1520.3 peak_memory_active:15.2 ",
        "",
        "",
        True,
    ),
    "DeepSpeed Chat": (
        "Epoch: {e}, Step: {b}, Rank: 0, loss = {y}\nEpoch: {e}, Step: {b}, Rank: "
        "1, loss = 7.5\n[" + CLOCK + "] [INFO] [logging.py:96:log_dist] [Rank 0] step={s}, "
        "skipped=0, lr=[9.6e-06, 9.6e-06], mom=[(0.9, 0.95)]",
        "Beginning of Epoch {e}/4, Total Micro Batches 15",
        "***** Evaluating perplexity, Epoch {e}/4 *****\nppl: 2.1, loss: 0.74\n"
        "[INFO] [loss_scaler.py:190:update_scale] [deepspeed] OVERFLOW! Rank 0 "
        "Skipping step. Attempted loss scale: 65536, reducing to 32768",
        False,
    ),
    "GPT-NeoX": (
        " samples/sec: 24.1 | iteration {s:8}/  320000 | elapsed time per "
        "iteration (ms): 1327.1 | learning rate: 1.8E-05 | approx flops per GPU: "
        "97.1TFLOPS | lm_loss: {y:.6E} | loss scale: 4096.0 | number of skipped "
        "iterations:   0 |",
        "",
        " validation results at iteration {s} | lm_loss value: 3.1E+00 | "
        "lm_loss_ppl value: 2.2E+01 |",
        True,
    ),
    "fastai": (
        "{s:<9} {y:<11} 0.912345    0.650000  00:12     ",
        "epoch     train_loss  valid_loss  accuracy  time",
        "Better model found at epoch {s} with valid_loss value: 0.91.",
        True,
    ),
    "PaddleOCR": (
        "[2024/05/{day:02} 10:{i:02}:11] ppocr INFO: epoch: [{e}/500], "
        "global_step: {s}, lr: 0.001000, loss: {y}, loss_shrink_maps: 4.8, "
        "loss_threshold_maps: 1.1, avg_reader_cost: 0.2 s, avg_batch_cost: 0.9 s, "
        "avg_samples: 8.0, ips: 8.8 samples/s, eta: {eta}",
        "",
        "[2024/05/01 10:00:11] ppocr INFO: cur metric, precision: 0.5, recall: "
        "0.4, hmean: 0.45\nbest metric, hmean: 0.45, best_epoch: {e}",
        True,
    ),
    "ESPnet": (
        "[gpu01:0/4] " + CLOCK + " (trainer:732) INFO: {e}epoch:train:{b}01-{b}99batch: "
        "iter_time=0.002, forward_time=0.1, loss_ctc=90.1, loss_att=60.2, "
        "acc=0.4, loss={y}, backward_time=0.1, grad_norm=50.1, loss_scale=1.000, "
        "optim0_lr0=1.2e-05, train_time=0.9",
        "[gpu01:0/4] " + CLOCK + " (trainer:284) INFO: {e}/70epoch started. Estimated time to "
        "finish: 1 day",
        "[gpu01:0/4] " + CLOCK + " (trainer:338) INFO: {e}epoch results: [train] "
        "iter_time=0.002, loss_ctc=90.1, loss=70.2, time=9 minutes, "
        "total_count={s}, [valid] loss_ctc=80.1, loss=66.1, cer=0.4",
        False,
    ),
    "WeNet": (
        CLOCK + " DEBUG TRAIN Batch {e}/{b}00 loss {y} loss_att 50.1 loss_ctc 70.2 lr "
        "0.00001 rank 0",
        "",
        CLOCK + " DEBUG CV Batch {e}/0 loss 40.1 loss_att 30.2 loss_ctc 50.3 history "
        "loss 39.1 rank 0\n" + CLOCK + " INFO Epoch {e} CV info cv_loss 41.2",
        False,
    ),
    "kohya": (
        "\rsteps:  {b}%|█▏   | {s}/600 [00:10<01:00,  1.21it/s, avr_loss={y}]",
        "\nepoch {e}/4",
        "saving checkpoint: out/last-00000{e}.safetensors",
        True,
    ),
    "MLX": (
        "Iter {s}: Train loss {y}, Learning Rate 1.000e-05, It/sec 0.512, "
        "Tokens/sec 412.1, Trained Tokens {s}00, Peak mem 9.1 GB",
        "",
        "Iter {s}: Val loss 1.5, Val took 12.1s\nIter {s}: Saved adapter weights "
        "to adapters/adapters.safetensors.",
        True,
    ),
    "Composer": (
        "[batch={s}/600]:\n\t Train time/epoch: 0\n\t Train time/batch: {s}\n\t Train "
        "time/sample: {s}00\n\t Train memory/peak_reserved_mem: 30.1\n\t Train "
        "trainer/device_train_microbatch_size: 8\n\t Train loss/train/total: {y}\n\t "
        "Train metrics/train/LanguageCrossEntropy: 3.3\n\t Train "
        "lr-DecoupledAdamW/group0: 0.0001",
        "",
        "[Eval batch=1/9] Eval on eval data\n[Eval batch=9/9] Eval on eval data:\n\t "
        "Eval metrics/eval/LanguageCrossEntropy: 3.5",
        True,
    ),
    "OLMo": (
        CLOCK + "\tnode1:0\tolmo.train:912\tINFO\t[step={s}/600,epoch=0]\n    "
        "optim/total_grad_norm=1.25\n    train/CrossEntropyLoss={y}\n    "
        "train/Perplexity=1,234\n    throughput/total_tokens=4,194,304",
        "",
        "",
        True,
    ),
    "llama2.c": (
        "{s} | loss {y} | lr 5.000000e-04 | 312.10ms | mfu 21.10%",
        "step {s}: train loss 4.1, val loss 4.2",
        "",
        True,
    ),
    "NeMo": (
        "Training epoch 0, iteration {s}/599 | lr: 1.4e-05 | global_batch_size: "
        "32 | global_step: {s} | reduced_train_loss: {y} | train_step_timing in "
        "s: 1.2 | consumed_samples: {s}00",
        "",
        "Validation: iteration 1/2\nEpoch 0, global step {s}: 'val_loss' reached "
        "1.5 (best 1.5), saving model to 'a/b--val_loss=1.50-epoch=0.ckpt' as top "
        "1",
        True,
    ),
    "guided-diffusion": (
        "----------------------\n| grad_norm | 1.2 |\n| loss      | {y} |\n| loss_q0 "
        "  | 0.9 |\n| mse       | 0.5 |\n| samples   | 1.2e+03 |\n| step      | {s} "
        "|\n----------------------",
        "",
        "",
        True,
    ),
    "Darknet with its layers": (
        "v3 (iou loss, Normalizer: (iou: 0.07, obj: 1.00, cls: 1.00) Region 139 "
        "Avg (IOU: 0.4), count: 3, class_loss = 90.1, iou_loss = 2.1, total_loss "
        "= 92.2 \nv3 (iou loss, Normalizer: (iou: 0.07, obj: 1.00, cls: 1.00) "
        "Region 139 Avg (IOU: 0.4), count: 3, class_loss = 90.1, iou_loss = 2.1, "
        "total_loss = 92.2 \nv3 (iou loss, Normalizer: (iou: 0.07, obj: 1.00, cls: "
        "1.00) Region 139 Avg (IOU: 0.4), count: 3, class_loss = 90.1, iou_loss = "
        "2.1, total_loss = 92.2 \n {s}: 3.1, {y} avg loss, 0.001000 rate, 3.9 "
        "seconds, {s}64 images, 9.1 hours left\nLoaded: 0.00003 seconds",
        "",
        "",
        True,
    ),
    "XGBoost cv": ("[{s}]\ttrain-mlogloss:{y}+0.00121\ttest-mlogloss:0.9+0.01", "", "", True),
    "MXNet": (
        "INFO:root:Epoch[{e}] Batch [{b}0]\tSpeed: 900.1 samples/sec\taccuracy=0.5\t"
        "cross-entropy={y}",
        "",
        "INFO:root:Epoch[{e}] Train-cross-entropy=1.2\nINFO:root:Epoch[{e}] "
        "Validation-cross-entropy=1.3",
        False,
    ),
    "Coqui": (
        "\x1b[1m   --> TIME: 2024-05-01 10:{i:02}:11 -- STEP: {b}/15 -- GLOBAL_STEP: "
        "{s}\x1b[0m\n     | > loss: {y}  (3.1)\n     | > log_mle: 0.7  (0.7)\n     | > "
        "loss_dur: 2.1  (2.2)\n     | > step_time: 0.5  (0.6)\n",
        " > EPOCH: {e}/1000",
        "  --> EVAL PERFORMANCE\n     | > avg_loader_time: 0.001 (+0)\n     | > avg_loss: 3.1 (+0)",
        True,
    ),
    "in Chinese": ("Epoch {s} 训练损失: {y} 验证损失: 0.9", "", "", True),
}


def read(text, column=None):
    return read_log(io.BytesIO(text.encode()), column)


def printed(line, before, after):
    lines = []
    for i, (s, y) in enumerate(zip(STEPS, LOSSES, strict=True)):
        e, b = divmod(i, BATCHES)
        values = {"i": i, "s": s, "y": y, "e": e + 1, "b": b + 1, "day": 1 + i // 40}
        values |= {"eta": "1 day, " * (i < 20) + "2:00:00", "rank": 3, "score": i * 37 % 64}
        values |= {"extra": " acc: 0.5" * (i % 4 == 0), "gap": "\n" * (i % 3 == 0)}
        values["file"] = "".join(chr(97 + int(digit)) for digit in str(i))
        templates = [before] * (b == 0) + [line] + [after] * (b == BATCHES - 1)
        lines += [template.format(**values) + "\n" for template in templates if template]
    return "".join(lines)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_loss_of_each_step_is_read(trainer):
    *templates, counts_on = TRAINERS[trainer]
    for text in (printed(*templates), SETTINGS * 45 + printed(*templates) + CLOSING):
        log = read(text)
        assert (log.losses.tolist(), log.restarts) == (LOSSES, ())
        if counts_on:
            assert log.steps.tolist() == STEPS


@pytest.mark.parametrize("trainer", sorted(set(TRAINERS) - {"a score beside the loss"}))
def test_a_second_run_in_the_file_is_a_restart(trainer):
    log = read((SETTINGS + printed(*TRAINERS[trainer][:3])) * 2)
    assert (log.losses.tolist(), log.restarts) == (LOSSES * 2, (len(LOSSES),))


@pytest.mark.parametrize("style", ["iterating", "updating", "lagging"])
def test_a_redrawn_bar_gives_each_step_once(style):
    tqdm = pytest.importorskip("tqdm").tqdm
    out = io.StringIO()
    losses = [*LOSSES[:5], LOSSES[4], *LOSSES[6:]] if style != "lagging" else LOSSES
    for epoch in range(EPOCHS):
        batches = losses[epoch * BATCHES : (epoch + 1) * BATCHES]
        options = {"file": out, "mininterval": 99 * (style == "lagging"), "miniters": 1}
        with tqdm(batches, f"Epoch {epoch}", **options) as bar:
            for loss in batches if style == "updating" else bar:
                if style == "updating":
                    bar.update()
                bar.set_postfix(loss=str(loss))
        for _ in (bar := tqdm(range(4), f"Epoch {epoch}", **options)):  # validation, unmarked
            bar.set_postfix(loss=77)
        out.write("\0" * 50)
    log = read(out.getvalue())
    assert (log.losses.tolist(), log.restarts) == (losses, ())


def test_keras_bars():
    rubbed_out = "\b" * 70 + "\r\x1b[1m{b:2}/15\x1b[0m \x1b[32m━━━━\x1b[0m 1s 9ms/step - loss: {y}"
    old = "\r{b:2}/15 [=====>......] - ETA: 3s - loss: {y} - accuracy: 0.5"
    for bar in (rubbed_out, old):
        closing = bar + " - val_loss: 0.9"
        log = read(printed(bar, "Epoch {e}/4", closing))
        assert (log.losses.tolist(), log.restarts) == (LOSSES, ())
    quiet = "Epoch {i}/60\n15/15 - 3s - 30ms/step - loss: {y} - val_loss: 0.9"
    log = read(printed(quiet, "", ""))
    assert (log.losses.tolist(), log.steps.tolist()) == (LOSSES, list(range(60)))


@pytest.mark.parametrize("label", ["[rank{}]: ", "[default{}]:", "{}: ", ""])
def test_ranks_that_flush_in_turn_are_one_run(label):
    text = "".join(
        f"{label.format(rank)}step {STEPS[i]} loss {LOSSES[i] + rank}\n"
        for start in range(0, len(STEPS), 10)
        for rank in range(4)
        for i in range(start, start + 10)
    )
    log = read(text)
    assert (log.losses.tolist(), log.steps.tolist(), log.restarts) == (LOSSES, STEPS, ())
    assert "ranks" in log.notes[0]
    if "rank" in label:
        assert read(text, "rank 2 - loss").losses[0] == LOSSES[0] + 2


def test_many_fits_in_one_file_are_restarts():
    fit = printed("[{s}]\tvalid's binary_logloss: {y}", "", "")
    recap = "Early stopping, best iteration is:\n[577]\tvalid's binary_logloss: 0.51\n"
    for text in (fit, fit + recap):
        log = read(text * 5)
        assert (log.losses.tolist(), log.steps.tolist()) == (LOSSES * 5, STEPS * 5)
        assert log.restarts == (60, 120, 180, 240)


def test_loss_terms_with_no_total_are_added_up():
    table = "epoch,train/box_loss,train/cls_loss,train/dfl_loss,val/box_loss\n"
    table += printed("{s},{y},1,0.5,9", "", "")
    header = "\n  Epoch  GPU_mem  box_loss  cls_loss  dfl_loss  Instances  Size\n"
    bar = "\r  {s}/600  3.6G  {y}  1  0.5  332  640: 100%|███| 9/9 [01:05<02:59,  5.9it/s]\n"
    scores = "  Class  Images  Instances  Box(P  R  mAP50  mAP50-95)\n  all  17  9  0.1  0.2  0  0"
    for text in (table, table.replace(",", ",    "), printed(header + bar + scores, "", "")):
        log = read(text)
        assert (log.losses.tolist(), log.steps.tolist()) == (
            pytest.approx(np.add(LOSSES, 1.5)),
            STEPS,
        )
        assert "added up" in log.notes[-1]
        assert read(text, log.column).losses.tolist() == log.losses.tolist()


def test_a_header_with_no_known_counter_names_the_columns():
    header = "E    #       LOSS TOK2VEC  LOSS NER  ENTS_F  SCORE \n---  ------  ------------\n"
    log = read(header + printed("{e:3}  {s:6}  {y:12}    100.00   61.20    0.61", "", ""))
    assert log.losses.tolist() == pytest.approx(np.add(LOSSES, 100))
    assert log.steps.tolist() == STEPS


def test_a_total_with_a_name_of_its_own_is_not_added_to_its_terms():
    assert read("kl_loss,vae_loss,recon_loss\n1,4,3\n0.5,2.5,2\n").column == "vae_loss"


@pytest.mark.parametrize("names", ["adam_loss,sgd_loss", "reg_loss_1,reg_loss_2", "kl_loss,d_loss"])
def test_losses_that_are_not_terms_of_one_are_not_added_up(names):
    with pytest.raises(LogError, match="--column"):
        read(f"step,{names}\n" + printed("{s},{y},1", "", ""))


@pytest.mark.parametrize("step", ["{s}", "0"])
def test_a_clock_and_a_counter_are_told_from_the_values(step):
    log = read(printed("17000000{i:02}123 {y} " + step, "", ""))
    assert log.losses.tolist() == LOSSES
    assert log.steps.tolist() == (STEPS if step != "0" else list(range(1, 61)))


@pytest.mark.parametrize("line", ["step {s}: {y}", "{s} tensor({y}, grad_fn=<MseLossBackward0>)"])
def test_a_step_and_a_value_with_no_name(line):
    log = read(printed(line, "", ""))
    assert (log.losses.tolist(), log.steps.tolist()) == (LOSSES, STEPS)


def test_a_stray_loss_does_not_displace_the_series():
    rows = [{"step": s, "ce_loss": y} for s, y in zip(STEPS, LOSSES, strict=True)]
    text = "".join(json.dumps(row) + "\n" for row in [*rows, {"train_loss": 3.0}])
    assert read(text).losses.tolist() == LOSSES


def test_two_kinds_of_line_that_are_as_frequent_are_not_mixed():
    with pytest.raises(LogError, match=r"'loss', 'loss \(from line 2\)'"):
        read(printed("epoch {i} loss: {y} lr: 0.1\nepoch {i} loss: 0.9 acc: 0.5", "", ""))
