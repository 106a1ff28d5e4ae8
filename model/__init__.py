"""The networks. Nothing here knows of ranks or flags."""

from .adversarial import AdaptiveWeight, LeCam
from .augment import AdaptiveP, Augment
from .average import update_average
from .kinds import KINDS, Kind, load
from .magvit import MagViT, MagViTConfig
from .magvit_gan import ClipDiscriminator
from .pixelsnail import PixelSNAIL, PriorConfig, code_loss
from .pixelsnail_sampler import sample_codes
from .quantize import FSQ, LFQ, VQ, Quantized, Quantizer
from .stylegan2 import Discriminator, GANConfig, Generator, mean_w
from .tokenizer import Tokenizer, pixels_of, psnr
from .transformer import Transformer, TransformerConfig
from .vqvae import VQVAE, VQVAEConfig

__all__ = [
    "FSQ",
    "KINDS",
    "LFQ",
    "VQ",
    "VQVAE",
    "AdaptiveP",
    "AdaptiveWeight",
    "Augment",
    "ClipDiscriminator",
    "Discriminator",
    "GANConfig",
    "Generator",
    "Kind",
    "LeCam",
    "MagViT",
    "MagViTConfig",
    "PixelSNAIL",
    "PriorConfig",
    "Quantized",
    "Quantizer",
    "Tokenizer",
    "Transformer",
    "TransformerConfig",
    "VQVAEConfig",
    "code_loss",
    "load",
    "mean_w",
    "pixels_of",
    "psnr",
    "sample_codes",
    "update_average",
]
