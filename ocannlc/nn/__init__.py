"""Neural-network blocks, written in the public language. They double as its tutorial.

A block takes a tensor and a name, which prefixes its parameters' names. Images are
`batch|height,width,channels`, and a sequence's position is its last batch axis.
"""

from ocannlc.nn.attention import cross_attention, learned_positions, multi_head_attention, rope, sinusoidal_positions
from ocannlc.nn.basic import (
    accuracy,
    cross_entropy,
    dropout,
    embedding,
    gelu,
    linear,
    log_softmax,
    mean,
    mlp,
    mlp_layer,
    one_hot,
    silu,
    softmax,
    width,
)
from ocannlc.nn.convolution import (
    avg_pool2d,
    conv2d,
    conv_bn_relu,
    depthwise_separable_conv2d,
    global_avg_pool2d,
    lenet,
    max_pool2d,
    mobile_cnn,
    resnet_block,
    vgg_block,
)
from ocannlc.nn.normalisation import batch_norm1d, batch_norm2d, layer_norm, rms_norm
from ocannlc.nn.transformer import (
    decoder_only_block,
    feed_forward,
    pre_norm_block,
    transformer_decoder_block,
    transformer_encoder_block,
)

__all__ = [
    "accuracy",
    "avg_pool2d",
    "batch_norm1d",
    "batch_norm2d",
    "conv2d",
    "conv_bn_relu",
    "cross_attention",
    "cross_entropy",
    "decoder_only_block",
    "depthwise_separable_conv2d",
    "dropout",
    "embedding",
    "feed_forward",
    "gelu",
    "global_avg_pool2d",
    "layer_norm",
    "learned_positions",
    "lenet",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mean",
    "mlp",
    "mlp_layer",
    "mobile_cnn",
    "multi_head_attention",
    "one_hot",
    "pre_norm_block",
    "resnet_block",
    "rms_norm",
    "rope",
    "silu",
    "sinusoidal_positions",
    "softmax",
    "transformer_decoder_block",
    "transformer_encoder_block",
    "vgg_block",
    "width",
]
