"""Fixed bounds on what a peer can grow or stall. docs/reference/limits.md has a row for each, which a test checks."""

KIB = 1024
MIB = 1024 * KIB

# What a client or server sends.
CLIENT_HELLO_BYTES = 16 * KIB  # one full TLS record; post-quantum hellos are about 2 KiB
HTTP_HEAD_BYTES = 64 * KIB  # room for large cookies and Kerberos tickets
HTTP_HEADER_COUNT = 256
CHUNK_LINE_BYTES = 4 * KIB
GRANT_HEADERS = 16  # of one request
GRANT_CHARACTERS = 256
INTERIM_RESPONSES = 16
PATH_READINGS = 32
STREAM_BUFFER_BYTES = 256 * KIB  # reading stops once this much is waiting
UNCOUNTED_BYTES = 32 * KIB  # of them, what does not count against the sandbox's `limits.buffered`
CPU_SLICE_SECONDS = 0.005  # of parsing and judging for one sandbox, before the others get a turn
CPU_STEP_SECONDS = 0.002  # of judging one request, before the loop goes on
SMALL_INPUT_BYTES = 4 * KIB  # of a request's target and body; a sandbox's larger ones are judged one at a time
LONG_STEP_SECONDS = 0.025  # a sandbox rests after a longer step that could not be split
LONGEST_REST_SECONDS = 30.0
JUDGING_THREADS = 64  # of a process; a sandbox has two at most for its requests
DISCARDED_BODY_BYTES = 64 * MIB  # read from a refused upload, so that its sender gets to see the refusal
HTTP2_STREAMS = 256  # at once, on one connection
HTTP2_FIRST_WINDOW_BYTES = 64 * KIB - 1  # what any stream may have waiting: the protocol's default
HTTP2_WINDOW_BYTES = 512 * KIB  # what a busy stream may, while HTTP2_SANDBOX_WINDOW_BYTES lasts
HTTP2_UNSENT_BYTES = 1 * MIB  # a peer this far behind is not read from; bodies alone stay well below it
HTTP2_RESET_BURST = 500  # of streams that have had no response yet
HTTP2_RESETS_PER_SECOND = 50
REPLAY_BYTES = 1 * MIB  # of a body, kept in case an HTTP/2 server says that it did not take the request
SEND_ATTEMPTS = 10  # for such a request
DNS_QUERY_BYTES = 4 * KIB
GZIP_SPARE_MEMBERS = 1000  # in a response that is inflated, beyond one for every GZIP_MEMBER_BYTES that it holds
GZIP_MEMBER_BYTES = 16
GRPC_MESSAGE_BYTES = 4 * MIB  # a compressed one that is scrubbed; what a gRPC client accepts by default

# PostgreSQL.
POSTGRES_STARTUP_BYTES = 10_000  # the server's own limit
POSTGRES_NAME_BYTES = 63  # the server cuts a longer name of a role or a database
POSTGRES_LOGIN_BYTES = 64 * KIB  # of a server's message during a login, and of all that follow the authentication
SCRAM_ITERATIONS = 100_000  # PostgreSQL's default is 4,096

# A body that a rule reads. These bound the time and the memory that parsing takes.
JSON_VALUES = 200_000
JSON_DEPTH = 64
MENDED_JSON_BYTES = 4 * MIB  # with half a surrogate pair in it, which is slow to replace
MODEL_BODY_BYTES = 50 * MIB  # what OpenAI takes; Anthropic takes 32 MB
MODEL_NAME_CHARACTERS = 256
BATCH_ITEMS = 100
GRAPHQL_TOKENS = 20_000  # shared by a batch's documents
GRAPHQL_TOKEN_CHARACTERS = 16  # on average
GRAPHQL_ROOT_FIELDS = 256  # of a request whose arguments are read; each gets a verdict
GRAPHQL_ARGUMENT_BYTES = 1 * MIB  # what they expand to; a document at the limit on tokens has less
S3_DELETED_KEYS = 1000  # as S3 allows
S3_NAME_CHARACTERS = 2048  # a bucket and a key, or a position in a listing
FORM_FIELDS = 1000  # PHP and Express drop those after this many
FORM_NAME_CHARACTERS = 256
FORM_ESCAPES = 500_000
FORM_PART_HEAD_BYTES = 2 * KIB
GIT_COMMAND_BYTES = 1 * MIB  # about 8,000 refs
GIT_REF_CHARACTERS = 1024
MCP_ID_CHARACTERS = 256
MATCHED_PATH_CHARACTERS = 128 * KIB  # a path's length times the request's readings: two of the longest
INSPECTED_BYTES = 32 * MIB  # a body's size, times its items, times the request's readings

# A registry's index, under `min_age`.
INDEX_BYTES = 128 * MIB  # unpacked; npm's full document has every version's manifest
INDEX_COMMAS = 4_000_000
INDEX_ENTRIES = 100_000
INDEX_TAG_CHARACTERS = 64 * KIB
INDEX_GROWTH = 4  # how many times larger its links may be once they are written as HTML
INDEX_SANDBOX_BYTES = 64 * MIB  # held at once, besides one more index
INDEX_REQUESTS = 8  # gatekeeper's own, at once, for one sandbox
INDEXES_ASKED = 8  # for the date of one file
INDEX_SECONDS = 120.0
CACHED_DATES = 200_000  # for one sandbox
CACHED_DATE_BYTES = 256  # a longer name counts as several
CACHED_DATES_SECONDS = 3600.0
REMEMBERED_INDEXES = 32
REMEMBERED_REDIRECTS = 4096

# Per sandbox.
CONNECTIONS = 1024  # by default
REQUESTS = 1024  # in progress at once, over both versions of HTTP
HTTP2_SANDBOX_STREAMS = REQUESTS + HTTP2_STREAMS  # over all connections; the surplus carries refusals
HTTP2_SANDBOX_WINDOW_BYTES = 32 * MIB  # lent to busy streams, beyond their first windows
REPLAY_SANDBOX_BYTES = 16 * MIB
LOCAL_PORTS = 32
INBOUND_PORTS = 256
INBOUND_BURST = 1000  # of new connections through a gateway
INBOUND_PER_SECOND = 200
SEARCH_DOMAINS = 32  # as many as Kubernetes allows
IDLE_UPSTREAMS = 64
ABANDONED_DIALS = 1024  # still under way, though their requests were cancelled
PENDING_QUERIES = 256
SEARCHES = 1024  # through a DNS search list, that are followed at once
RATIONED_CALLS = 8  # about approvals and denials
SANDBOX_LOOKUPS = 32  # in progress at once
SPOOLED_BYTES = 64 * MIB  # request bodies kept back to be judged, approved or signed
SIGNED_BODY_BYTES = 32 * MIB  # one body kept back to be hashed for AWS
PENDING_APPROVALS = 32
REMEMBERED_DENIALS = 50
REFUSAL_RECORD_BURST = 1000
REFUSAL_RECORDS_PER_SECOND = 100

# Calls to models.
USAGE_DOCUMENT_BYTES = 256 * KIB  # of a reply or an event; of a longer one the end is kept
USAGE_UNPACKED_BYTES = 16 * MIB  # what one piece of a compressed reply may unpack to
OPEN_CALLS = 1024  # of one sandbox, with a reservation
WAITING_CALLS = 64  # of one sandbox, for room in a budget
RESERVATION_WAIT_SECONDS = 240.0  # less than Codex waits for a stream's first event
OPEN_CALL_SECONDS = 900.0  # after which nobody waits for a call, and its reservation counts as spent until it ends
SPENDING_SERIES = 500  # pairs of a principal and a model in the metrics

# Per user of the control socket, other than the daemon's owner.
CONTROL_CONNECTIONS = 2048  # two for each run
CALLS_AT_ONCE = 8  # on each

# Per process.
QUEUED_ALERTS = 1000  # for each channel
CACHED_CERTIFICATES = 1024
CACHED_LOOKUPS = 8192
CACHED_HOSTS = 1024
NARROWED_TOKENS = 1024  # for each GitHub App whose repositories come from labels
SECRET_BYTES = 16 * KIB
KUBECONFIG_BYTES = 8 * MIB
KUBE_QUERY_PARAMETERS = 100
KUBE_PROTOBUF_FIELDS = 2000
TOKEN_FILE_BYTES = 128 * KIB  # each half holds a refresh token and an access token, or the remembered secrets
SHARED_SECRETS = 4096
STORED_REFRESH_TOKENS = 1024
SERVICE_REPLY_BYTES = 1 * MIB  # from Vault or a token endpoint
REMEMBERED_SECRETS = 3  # for each credential, so that one just replaced is still scrubbed
MESSAGE_BYTES = 192 * KIB  # fits a request head, and the kernel's default socket buffer
QUEUED_MESSAGES = 4096
RECORD_TEXT_CHARACTERS = 2048
PREVIEW_BYTES = 64 * KIB  # of a body, stored with its approval
WEB_BODY_BYTES = 256 * KIB  # a click from Slack quotes the whole message
WEB_CONNECTIONS = 256

# The hub.
HUB_LINKS = 10_000  # to one replica
HUB_HOST_LINKS = 16  # of them, from one host: one for each of its daemons
HUB_REPLICAS = 8  # that a host connects to
HUB_POSTED_BYTES = 1 * MIB  # of a body that goes to the hub for a message
HUB_CALL_BYTES = 3 * MIB  # such a body and its approval
HUB_REPLY_BYTES = SPOOLED_BYTES  # a whole body, when the page asks for it
HUB_FRAMES_PER_SECOND = 100  # from one host
HUB_CPU_SHARE = 0.03  # of the hub's time, for one host's messages
HUB_CPU_BURST_SECONDS = 0.1
HUB_HEARTBEAT_SECONDS = 10.0

# Seconds.
HANDSHAKE_SECONDS = 30.0  # a TLS handshake, or a connection's first bytes
HEAD_SECONDS = 30.0  # from the first byte of a request's head to its last
KEEP_ALIVE_SECONDS = 300.0  # from the end of one response to the end of the next request's head
IDLE_SECONDS = 3600.0  # a model may think for a long time before it sends a byte
CONNECT_SECONDS = 10.0
LONGEST_CONNECT_SECONDS = 120.0
DIAL_SECONDS = 300.0  # longer than any dial can take: two look-ups and two attempts to connect
NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305's delay before another address is tried alongside
LOOKUP_SECONDS = 6.0
SEARCH_SECONDS = 60.0  # from a search's first query to its last
SEARCH_STEP_SECONDS = 3.0  # for a client to go on from a refused step to the name itself
LOOKUP_TTL_FLOOR_SECONDS = 30.0  # repeating a name must not repeat the look-up: that would be a signal
LOOKUP_TTL_CEILING_SECONDS = 300.0
IDLE_UPSTREAM_SECONDS = 60.0
IDLE_UPSTREAM_WRITE_SECONDS = 4.0  # many servers close at five, and a write that is lost cannot be repeated
BARRED_WAIT_SECONDS = 0.25  # for a refused client's first bytes, to refuse it in its own protocol
SERVER_FIRST_SECONDS = 5.0  # off the web's ports, a silent client is probably waiting for a banner
DISCARD_SECONDS = 10.0
REFUSED_PUSH_SECONDS = 600.0  # git reads the answer only after it has sent its whole pack
KEPT_BODY_SECONDS = 120.0  # for all of a body that is kept back
KEPT_BODY_PAUSE_SECONDS = 10.0  # a streaming call waits for an answer before it sends more
HANGUP_CHECK_SECONDS = 0.5  # how often a client that is not being read is checked for a reset
HANGUP_PROBE_SECONDS = 5  # between keep-alive probes of such a client
CALL_SECONDS = 30.0
SHARED_FETCH_SECONDS = 5.0  # how long a broker waits for the secret that another is fetching
SERVICE_SECONDS = 15.0  # one call to Vault or a token endpoint
LONGEST_COMMAND_SECONDS = 120.0
KUBE_PLUGIN_SECONDS = 30.0
RELOAD_SECONDS = 180.0
TICKET_SECONDS = 900.0  # time to pull an image
START_SECONDS = 60.0
RESTART_SECONDS = 10.0  # how long a call waits for a worker that is being replaced
DRAIN_SECONDS = 0.5  # for what a sandbox sent just before it ended
LONGEST_HOLD_SECONDS = 3600.0
LONGEST_POLL_SECONDS = 300.0
WEB_SECONDS = 30.0  # one connection to the web listener
LEAF_SECONDS = 24 * 3600.0

# Export.
EXPORTS = 8
EXPORT_NAME_CHARACTERS = 64
EXPORT_BATCH_RECORDS = 2000
EXPORT_SANDBOXES = 16384  # whose pod or container is remembered
EXPORT_RETRY_SECONDS = 30.0  # the longest pause between attempts
EXPORT_RETRY_AFTER_SECONDS = 3600.0  # the longest that a destination can ask for
EXPORT_PATIENCE_SECONDS = 10.0  # of failures, before the daemon is unhealthy
EXPORT_REJECTION_SECONDS = 300.0  # for which a rejected record counts against health
EXPORT_FINISH_SECONDS = 3.0  # for what is unsent when the daemon stops
IDLE_CURSOR_SECONDS = 7 * 86400.0  # after which a cursor that no daemon uses holds no file back
