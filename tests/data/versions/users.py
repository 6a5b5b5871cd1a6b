"""A user's own classes around transformers' models, and how the stored answers were asked for."""

from collections.abc import Mapping

import torch
import transformers


class Headed(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.embeddings = body, body.embeddings
        self.head = torch.nn.Linear(8, 3)

    def forward(self, **inputs):
        states = self.body(**inputs, output_hidden_states=True).hidden_states
        return (self.head(states[-1] + states[1] + self.embeddings(inputs["input_ids"])),)


class Tagger(transformers.BertPreTrainedModel):
    def __init__(self, config, tags):
        super().__init__(config)
        self.bert = transformers.BertModel(config, add_pooling_layer=False)
        self.head, self.scale = torch.nn.Linear(8, tags), 2.0
        self.post_init()

    def forward(self, **inputs):
        return (self.head(self.bert(**inputs)[0]) * self.scale,)


def answer_of(model, inputs):
    if "text_inputs" in inputs:
        return torch.tensor(list(model(**inputs)[0]["generated_text"].encode()))
    if "max_new_tokens" in inputs:
        return model.generate(**inputs)
    with torch.no_grad():
        output = model(**inputs)
    return next(iter(output.values())) if isinstance(output, Mapping) else output[0]


def encoded(tokenizer):
    texts = ["Hello world, zebra <x>!", "hello"]
    batch = tokenizer(texts, padding=True, truncation=True)
    ids = batch["input_ids"][0]
    decoded = tokenizer.decode(ids), tokenizer.decode(ids, skip_special_tokens=True)
    return {
        "batch": dict(batch),
        "pair": dict(tokenizer(*texts)),
        "texts": [text.split() for text in decoded],
        "size": len(tokenizer),
    }
