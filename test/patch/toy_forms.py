"""The toy recipe with each form of training step that icefall's newer recipes have."""

from .toy import between, varied

_STEP = between("            with torch.autocast", "        except Exception:")
_AUTOCAST = 'with torch.autocast("cpu", dtype=torch.float16, enabled=bool(params.use_fp16)):'
_FORWARD = f"""
{_AUTOCAST}
    loss, loss_info = compute_loss(params, model, batch, is_training=True)
tot_loss = (tot_loss * 0.99) + loss_info
"""
_UPDATE = """
scheduler.step_batch(params.batch_idx_train)
scaler.step(optimizer)
scaler.update()
optimizer.zero_grad()
"""
_BACKWARD = "scaler.scale(loss).backward()"
_LOOP = "    for batch_idx, batch in enumerate(train_dl):\n"
_COUNT = "        params.batch_idx_train += 1\n"
_SIZE = 'batch_size = len(batch["supervisions"]["text"])'
_END = "    params.train_loss ="
_RETURN = "    return loss, MetricsTracker("


def indented(code, levels=1):
    return "".join("    " * levels + line + "\n" for line in code.splitlines() if line)


def step(*parts):
    return _STEP, indented("\n".join(parts), 3)


DRAWS_BATCHES = (
    _LOOP,
    "    batches, batch_idx = iter(train_dl), -1\n    while True:\n        try:\n"
    "            batch = next(batches)\n        except StopIteration:\n            break\n"
    "        batch_idx += 1\n",
)

# As in the SSL recipes: updates are counted, the loss reads that count, and the batches that are
# left over at an epoch's end are dropped.
ACCUMULATES = varied(
    (_COUNT, ""),
    (_RETURN, "    loss = loss / (1 + params.batch_idx_train)\n" + _RETURN),
    step(
        _FORWARD,
        "scaler.scale(loss / 3).backward()",
        "if batch_idx % 3 == 2:  # every third",
        indented(_COUNT.strip() + _UPDATE),
        "else:\n    continue",
    ),
    (_END, "    if batch_idx % 3 != 2:\n        optimizer.zero_grad()\n" + _END),
)

# As in f5-tts and valle: batches are counted, across epochs; the clip is optional, and the
# scheduler is stepped after the update.
ACCUMULATES_ACROSS_EPOCHS = varied(
    DRAWS_BATCHES,
    step(
        _FORWARD,
        _BACKWARD,
        """
if params.batch_idx_train >= 3:
    if params.batch_idx_train % 3 == 0:
        if params.base_lr > 0.01:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        for k in range(3):
            scheduler.step_batch(params.batch_idx_train)
""",
    ),
)

# As in ZipVoice and valle.
UNPACKS = varied(
    (
        "def compute_loss(params, model, batch,",
        "def compute_loss(params, model, inputs, supervisions,",
    ),
    ('    supervisions = batch["supervisions"]\n', ""),
    ('model(batch["inputs"].', "model(inputs."),
    (_RETURN, "    return scores, loss, MetricsTracker("),
    (
        "def compute_validation_loss",
        "def unpack(batch):\n"
        '    return batch["inputs"] @ (torch.eye(6) / 3), batch["supervisions"]\n\n\n'
        "def compute_validation_loss",
    ),
    (
        between("loss, loss_info = compute_loss(params=", "\n        assert loss.requires"),
        "inputs, said = unpack(batch)\n"
        "        scores, loss, loss_info = compute_loss(params, model, inputs, said, False)",
    ),
    (_SIZE, _SIZE + "\n        inputs, said = unpack(batch)"),
    step(
        _FORWARD.replace("loss, loss_info =", "_, loss, loss_info =").replace(
            "batch,", "inputs, said,"
        ),
        _BACKWARD,
        _UPDATE,
    ),
    (
        "loss, _ = compute_loss(params, model, train_dl.dataset[cuts],",
        "_, loss, _ = compute_loss(params, model, *unpack(train_dl.dataset[cuts]),",
    ),
)

# As in matcha: the update is inside the autocast, and the info is made after it.
SUMS_A_DICT = varied(
    (
        "def compute_validation_loss",
        """def get_terms(params, model, batch):
    loss = compute_loss(params, model, batch, True)[0] / len(batch["inputs"])
    return {"loss": loss, "penalty": loss.sqrt()}


def compute_validation_loss""",
    ),
    step(
        _AUTOCAST,
        indented(f"""
losses = get_terms(params, model, batch)
loss = sum(losses.values())
{_BACKWARD}{_UPDATE}
loss_info = MetricsTracker()
loss_info["frames"] = batch_size
for key, value in losses.items():
    loss_info[key] = value.item() * batch_size
tot_loss = tot_loss + loss_info
"""),
    ),
)

# As in Whisper. The other branch works here, so that it can be compared too.
DEEPSPEED = varied(
    (
        "    return parser",
        '    parser.add_argument("--deepspeed", action="store_true")\n    return parser',
    ),
    step(
        _FORWARD,
        "if params.deepspeed:\n    model.backward(loss)\n    model.step()\nelse:",
        indented(_BACKWARD + _UPDATE),
    ),
    (
        "    toy = ",
        """    if params.deepspeed:
        model.backward = torch.Tensor.backward
        model.step = lambda: (optimizer.step(), optimizer.zero_grad())

    toy = """,
    ),
)

# As in mgb2 and iwslt22_ta: the loss function hides what is not finite, and says so.
TESTS_ITS_LOSS = varied(
    (_RETURN, "    inf_flag, loss = not loss.isfinite(), loss.nan_to_num()\n" + _RETURN),
    ('supervisions["num_frames"].sum()))', 'supervisions["num_frames"].sum())), inf_flag'),
    ("loss, loss_info = compute_loss(params=", "loss, loss_info, _ = compute_loss(params="),
    ("loss, _ = compute_loss(", "loss, _, _ = compute_loss("),
    step(
        _FORWARD.replace("loss_info =", "loss_info, inf_flag ="),
        "if not inf_flag:",
        indented(_BACKWARD + _UPDATE),
        "else:\n    continue",
    ),
)

# As in the recipes that mix LibriSpeech with GigaSpeech.
READS_FIRST_CUT = varied(
    DRAWS_BATCHES, (_SIZE, _SIZE + '\n        first = batch["supervisions"]["cut"][0].id')
)

# As in the KWS recipes.
FINETUNE = varied(
    (between("def compute_validation_loss", "def train_one_epoch"), ""),
    ("import nn\n", "import nn\nfrom train import compute_validation_loss\n"),
)

FORMS = {
    "accumulates": ACCUMULATES,
    "accumulates across epochs": ACCUMULATES_ACROSS_EPOCHS,
    "unpacks the batch": UNPACKS,
    "sums a dict": SUMS_A_DICT,
    "DeepSpeed beside": DEEPSPEED,
    "tests its loss": TESTS_ITS_LOSS,
    "reads the first cut": READS_FIRST_CUT,
}
