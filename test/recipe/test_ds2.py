import copy

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from icefall_stability.recipe.ds2 import RNN_TYPES, DeepSpeech2


@pytest.mark.parametrize("rnn_type", RNN_TYPES)
def test_padding_changes_neither_outputs_nor_batch_norm(rnn_type):
    torch.manual_seed(0)
    model = DeepSpeech2(5, 4, 8, 2, rnn_type)
    twin = copy.deepcopy(model)
    features, lengths = torch.randn(3, 41, 80), torch.tensor([41, 30, 9])
    padded = torch.full((3, 64, 80), float("nan"))
    for row, length in enumerate(lengths):
        padded[row, :length] = features[row, :length]

    (tight, frames), (loose, _) = model(features, lengths), twin(padded, lengths)

    assert frames.tolist() == [11, 8, 3]
    for row, length in enumerate(frames):
        torch.testing.assert_close(tight[row, :length], loose[row, :length], atol=1e-4, rtol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_layer_equals_torchs_bidirectional_lstm():
    torch.manual_seed(0)
    layer = DeepSpeech2(5, 4, 8, 2).rnns[1].eval()
    reference = torch.nn.LSTM(8, 8, batch_first=True, bidirectional=True)
    reverse = {f"{key}_reverse": value for key, value in layer.backward.state_dict().items()}
    reference.load_state_dict({**layer.onward.state_dict(), **reverse})
    x, lengths = torch.randn(3, 7, 8), torch.tensor([7, 4, 1])

    both, _ = pad_packed_sequence(reference(pack_padded_sequence(x, lengths, True))[0], True)

    torch.testing.assert_close(layer(x, lengths), both[..., :8] + both[..., 8:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("rnn_type", RNN_TYPES)
def test_under_bf16_every_rnn_runs_in_fp32_outside_autocast(rnn_type):
    """On CUDA, autocast would hand them to cuDNN in fp16."""
    model, seen = DeepSpeech2(5, 4, 8, 2, rnn_type), []

    def note(module, inputs, outputs):
        seen.append((outputs[0].dtype, (torch.ones(1, 1) @ torch.ones(1, 1)).dtype))

    for module in model.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.register_forward_hook(note)
    with torch.autocast("cpu", torch.bfloat16):
        log_probs, _ = model(torch.randn(2, 40, 80), torch.tensor([40, 21]))
    log_probs.sum().backward()

    assert seen == [(torch.float32, torch.float32)] * 4
    assert all(p.grad.isfinite().all() for p in model.parameters())
