"""Holds the fixed limits on a request. docs/api.md lists them."""

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_CONTAINERS = 1 << 17  # arrays and objects in one body
MAX_VALUES = 1 << 19  # in one body, where equal integers in arrays count as one
MAX_OBJECT_MEMBERS = 1 << 16
MAX_ARRAY_ITEMS = 1 << 21
MAX_CHOICES = 128
MAX_SEQUENCES = 1024  # prompts times choices
MAX_REQUEST_TOKENS = 1 << 22  # the prompt tokens of all those sequences
MAX_INTEGERS = MAX_REQUEST_TOKENS + (1 << 16)  # in one body's arrays
MAX_MESSAGES = 8192
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 256
MAX_LOGIT_BIASES = 1024
MAX_SALT_CHARACTERS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256
MAX_TOOLS = 512
MAX_TEXTS = 2048  # in one list to embed, rerank or score, as at OpenAI
MAX_RANK_FIELDS = 64
MAX_INSTRUCTION_CHARACTERS = 8192  # it is tokenized again with each text
# So many texts, or tokens of texts, take one place in the queues. A replica is through with them in a step or a few.
TEXTS_PER_PLACE = 32
TOKENS_PER_PLACE = 16 << 10

MAX_IMAGES = 128  # shardline_core.images has the limit on the pixels of each
MAX_IMAGE_BYTES = 20 << 20  # of one file
MAX_REQUEST_IMAGE_BYTES = 48 << 20  # of all of a request's
MAX_IMAGE_BODY_BYTES = 65 << 20  # takes the place of MAX_BODY_BYTES in a chat, if the model takes images
MAX_SENT_IMAGE_BYTES = 256 << 20  # a request's files, counted once for each choice
MAX_HELD_IMAGE_BYTES = 1 << 30  # the files of all open requests
IMAGE_SECONDS = 10  # of CPU time, to check one
IMAGE_MEMORY_BYTES = 2 << 30
FETCH_SECONDS = 20  # for all of a request's remote images
MAX_REDIRECTS = 5
MAX_URL_CHARACTERS = 8192  # of a remote one

MAX_GRAMMAR_BYTES = 512 << 10  # a schema, regex or grammar, or the schemas of all the tools that one enforces
MAX_CONSTRAINT_BYTES = 32 << 20  # that, or the bad words, counted once for each sequence
GRAMMAR_SECONDS = 5  # of CPU time, to compile one
GRAMMAR_MEMORY_BYTES = 1 << 30

# Text with more characters than this for each token of the context is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 32
# Counting tokens is how a client learns that a text is too long, so that may pass the context, up to this.
MAX_COUNTED_CHARACTERS = 1 << 20

HEADER_SECONDS = 20  # for a request's headers to arrive
LARGE_HEADER_BYTES = 16 << 10  # once that much of them has come, the rest must follow at once
MAX_IDLE_CONNECTIONS = 8192  # those that carry no request
BODY_SECONDS = 120  # for a body to arrive
MAX_HELD_BODY_BYTES = 256 << 20  # of all the bodies that are being read or wait to be tokenized
SMALL_BODY_BYTES = 64 << 10  # those up to this size do not count
SPARE_REQUESTS = 256  # how many may be open beyond twice the sequences that the replicas hold
MAX_UNREAD_TOKENS = 1 << 16  # how far a stream's client may fall behind
UNREAD_SECONDS = 300  # how long a client may read nothing of what is sent to it

MAX_ADMIN_BODY_BYTES = 64 << 10

MAX_FILE_BYTES = 1 << 30  # of one upload to /v1/files
MAX_STORED_FILE_BYTES = 16 << 30  # of uploads and results. Keys share it as they share the other limits
MAX_FILES = 10_000  # for each key, as are the next two
MAX_BATCHES = 10_000
MAX_OPEN_BATCHES = 1000
MAX_BATCH_LINES = 1_000_000  # of a file in /v1/batches
MAX_CUSTOM_ID_CHARACTERS = 1024
