"""Trains a tiny LLaVA on packs to name the colour of an image."""

import tempfile

import transformers
from PIL import Image

import fastcollate

COLOURS = ["red", "green", "blue", "yellow"]
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
tokenizer.add_tokens("<image>", special_tokens=True)
images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
processor = transformers.LlavaProcessor(
    images, tokenizer, 8, "default", num_additional_image_tokens=1
)

sizes = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
config = transformers.LlavaConfig(
    vision_config={**sizes, "image_size": 16, "patch_size": 8},
    text_config={**sizes, "vocab_size": len(tokenizer)},
    image_token_index=processor.image_token_id,
)
model = transformers.LlavaForConditionalGeneration(config)


def row(colour: str, answer: str) -> transformers.BatchFeature:
    image = Image.new("RGB", (20, 20), colour)
    return processor(text=f"<image> is{answer}", images=image, return_tensors="pt")


# Rows without an image may share a batch with the others.
rows = [row(colour, f" {colour}") for colour in COLOURS] + [processor(text="No image here")]
collator = fastcollate.DataCollatorForVisionLanguage(processor, config=config)
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=150,
        learning_rate=5e-3,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, collator, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    fastcollate.attach(trainer, pack=32).train()

answers = [tokenizer.decode(model(**row(colour, "")).logits[0, -1].argmax()) for colour in COLOURS]
print("It sees:" + "".join(answers))
