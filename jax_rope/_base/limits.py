"""Bounds on what describes a model, far above any real one's, so that a slip cannot fill the memory.

docs/models.md states them.
"""

MAX_WIDTH = 65_536  # channels in a head or a rotary span
MAX_AXES = 1024
MAX_LAYERS = 4096
MAX_LAYER_TYPES = 16  # with an entry in rope_parameters
MAX_ROPES = 256  # layers of a config whose settings of the rope differ
MAX_CHANNELS = 4 * MAX_WIDTH  # in all those ropes together
MAX_TOKENS = 1 << 24  # in the sequence of a diffusion transformer
MAX_REFERENCES = 1024  # images beside the one that it makes
MAX_ENTRIES = 1 << 20  # in a static sequence
MAX_INTEGER = 2**63 - 1
# Products and squares of a few such numbers stay within float64.
SMALLEST_POSITIVE, LARGEST_POSITIVE = 1e-100, 1e100
MAX_NESTING = 16  # configs inside configs
MAX_NAME = 256  # characters in a config's model_type, layer type and the like
MAX_FILE_BYTES = 64 << 20
