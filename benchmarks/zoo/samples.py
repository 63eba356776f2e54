"""What the zoo's models are fed: English text, smooth images and voice-like sound, different in each step."""

import torch
from torch.nn import functional

ROWS, LENGTH = 2, 16
RATE = 16_000  # samples of sound a second
IGNORED = -100  # the label of a padded position
TEXT = (
    "The river had been rising since Tuesday, and by Friday morning the lower bridge was closed to traffic. "
    "Farmers moved their cattle to the high fields behind the church, while the school sent the children home early. "
    "Nobody in the village could remember so much rain in October. An engineer from the county measured the water "
    "every hour and wrote the numbers on a board outside the post office. On Sunday the wind changed, the clouds "
    "broke up, and the level began to fall. It took three more weeks to clear the mud from the mill, and the baker "
    "said that the bread tasted of it until Christmas."
)

Batch = dict[str, torch.Tensor]


def text_batch(tokens: torch.Tensor, step: int, padded: bool) -> Batch:
    """The step's rows of the text. In a padded batch the last row is shorter than the others."""
    positions = step * ROWS * LENGTH + torch.arange(ROWS * LENGTH).view(ROWS, LENGTH)
    mask = torch.ones(ROWS, LENGTH, dtype=torch.long)
    if padded:
        mask[-1, LENGTH // 2 + 1 :] = 0
    labels = tokens[(positions + 1) % len(tokens)].masked_fill(mask == 0, IGNORED)
    return {"input_ids": tokens[positions % len(tokens)] * mask, "attention_mask": mask, "labels": labels}


def image_batch(side: int, step: int) -> Batch:
    """Images whose detail fades with its frequency, as that of photographs does."""
    generator = torch.Generator().manual_seed(step)
    pixels = torch.zeros(ROWS, 3, side, side)
    for cells in (2, 4, 8, 16, 32):
        brightness, colour = (torch.randn(ROWS, channels, cells, cells, generator=generator) for channels in (1, 3))
        pixels += functional.interpolate(brightness + colour / 2, size=side, mode="bicubic") / cells**0.7
    return {"pixel_values": pixels / pixels.std(), "labels": torch.randint(1000, (ROWS,), generator=generator)}


def voices(samples: int, step: int) -> torch.Tensor:
    """Vowel-like sound: the harmonics of a gliding pitch, swelling and fading, over a little hiss."""
    generator = torch.Generator().manual_seed(step)
    time, harmonics = torch.arange(samples) / RATE, torch.arange(1, 25)[:, None]
    pitch = 100 + 120 * torch.rand(ROWS, 1, 1, generator=generator)
    strengths = torch.rand(ROWS, len(harmonics), 1, generator=generator) / harmonics
    tone = (strengths * torch.sin(2 * torch.pi * harmonics * pitch * (time + time**2 / 2))).sum(1)
    sound = tone * torch.sin(12 * time) ** 2 + torch.randn(ROWS, samples, generator=generator) / 100
    return sound / sound.std()


def random_labels(classes: int, step: int, *shape: int) -> torch.Tensor:
    return torch.randint(classes, (ROWS, *shape), generator=torch.Generator().manual_seed(step))
