"""The command-line options that training and translation share, since both must describe the same model."""

import argparse
from typing import Any


def model_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for side in "source", "target":
        parser.add_argument(
            f"--{side}-corpus", required=True, help=f"the {side} training text, a sentence on each line"
        )
    parser.add_argument("--unk-threshold", type=int, default=50, help="a word seen no more often than this is <UNK>")
    parser.add_argument("--use-attention", action="store_true", help="let the decoder attend to the encoder's outputs")
    parser.add_argument(
        "--use-bidirectional-encoder",
        action="store_true",
        help="run the first layer in both directions, and halve the units of the encoder's cells",
    )
    for part, embedding_size in ("encoder", 256), ("decoder", 512):
        parser.add_argument(f"--{part}-num-layers", type=int, default=2, help=f"LSTMs in the {part}")
        parser.add_argument(f"--{part}-cell-num-units", type=int, default=512, help="units in each of them")
        parser.add_argument(f"--{part}-embedding-size", type=int, default=embedding_size, help="numbers for each word")
    parser.add_argument("--decoder-softmax-size", type=int, help="project the decoder's outputs to this size first")
    return parser


def model_params(args: argparse.Namespace) -> dict[str, Any]:
    encoder_units = args.encoder_cell_num_units
    if args.use_bidirectional_encoder:
        if encoder_units % 2:
            raise ValueError(f"a bidirectional encoder needs an even --encoder-cell-num-units, not {encoder_units}")
        encoder_units //= 2
    return {
        "attention": "regular" if args.use_attention else "none",
        "encoder_type": {
            "encoder_layer_configs": [{"num_units": encoder_units} for _ in range(args.encoder_num_layers)],
            "use_bidirectional_encoder": args.use_bidirectional_encoder,
        },
        "decoder_layer_configs": [{"num_units": args.decoder_cell_num_units} for _ in range(args.decoder_num_layers)],
        "encoder_embedding_size": args.encoder_embedding_size,
        "decoder_embedding_size": args.decoder_embedding_size,
        "decoder_softmax_size": args.decoder_softmax_size,
    }
