"""Trains a tiny CTC model to spell words in which each letter is a tone."""

import numpy as np
import torch
from transformers import AutoProcessor, Wav2Vec2Config, Wav2Vec2ForCTC

from fastcollate import DataCollatorForSpeech

processor = AutoProcessor.from_pretrained("facebook/wav2vec2-base-960h")


def row(word):
    tones = [np.sin(np.arange(400) * (ord(letter) - 64) / 9) for letter in word]
    audio = processor.feature_extractor(np.concatenate(tones), sampling_rate=16_000)
    return {"input_values": audio.input_values[0], "labels": processor.tokenizer(word).input_ids}


batch = DataCollatorForSpeech(processor)([row(word) for word in ("CAT", "HORSE", "OX")])

torch.manual_seed(0)
config = Wav2Vec2Config(
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=1,
    intermediate_size=32,
    conv_dim=(16, 16),
    conv_kernel=(16, 16),
    conv_stride=(8, 16),
    num_conv_pos_embeddings=16,
    mask_time_prob=0,
    layerdrop=0,
)
model = Wav2Vec2ForCTC(config)
optimizer = torch.optim.Adam(model.parameters(), 0.005)
for _ in range(150):
    loss = model(**batch).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(processor.batch_decode(model.eval()(batch.input_values).logits.argmax(-1)))
