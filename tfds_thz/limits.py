"""Upper limits on input sizes, far above normal use. docs/data.md lists them."""

MAX_PIXELS = 64_000_000
MAX_IMAGE_BYTES = 512 * 2**20
MAX_ANNOTATION_BYTES = 4 * 2**20
MAX_LIST_BYTES = 256 * 2**20
MAX_NESTING = 100
MAX_OBJECTS = 1000
MAX_UNPACKED_BYTES = 64 * 2**30
