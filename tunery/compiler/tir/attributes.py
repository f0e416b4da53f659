"""The attributes by which the passes tell the writers about a function."""

CONSTANTS = "layout_free_buffers"  # the places of the arguments that are weights
# An attribute: about how many bytes of weights the model reads between two calls of a function.
COLD_BYTES = "tunery.cold_bytes"
# It finds a tensor's range and rounds it, which the product that reads the levels may do instead.
QUANTISER = "tunery.quantiser"
# On a product with weights of a few bits: it may round its input to int8, in blocks of this size.
ROUNDED_BLOCK = "tunery.rounded_block"
# Many of its int8 weights are so large that an instruction which saturates would not pay.
LARGE_WEIGHTS = "tunery.large_weights"
IS_SAMPLE = "tunery.sample"  # it stands for a function whose sizes vary, at one size
TILING = "tunery.tiling"  # on a sample's kernel: its knobs, as JSON
# On a block: it only packs weights, so it can run when the model is built.
PACKING = "meta_schedule.layout_rewrite_preproc"
# On a Relax function: its one caller has checked the alignment and the ranges of its inputs.
TRUSTS_INPUTS = "tunery.trusts_inputs"
