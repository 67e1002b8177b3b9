"""The names of the arrays in model files and snapshots. The strings must never change."""

# The learned state: what labels have changed, and a rollback restores.
WEIGHTS = "weights"
MULTIPLIERS = "gains"
GROUPS = "groups"
SCALES = "scales"
CLASS_COUNTS = "experience"
ENTITY_KEYS = "entity_keys"
ENTITY_LABELS = "entity_known"
QUEUE = "queue"
STATUSES = "marks"
BUFFER_COUNTS = "label_counts"
DELAYS = "delays"
CATEGORY_POSITIVES = "category_positives"
TREE_HEADER = "tree_header"
TREE_NODES = "tree_nodes"
REPORTS = "reports"
REPORTERS = "reporters"
LEARNED_STATE = (
    *(WEIGHTS, MULTIPLIERS, GROUPS, SCALES, CLASS_COUNTS, ENTITY_KEYS, ENTITY_LABELS),
    *(
        QUEUE,
        STATUSES,
        BUFFER_COUNTS,
        DELAYS,
        CATEGORY_POSITIVES,
        TREE_HEADER,
        TREE_NODES,
        REPORTS,
        REPORTERS,
    ),
)

CONTROL = "control"
CLOCK = "clock"
SILENCE = "silence"
THRESHOLD = "threshold"
COUNTERS = "tally"
ENTITY_HEADER = "census"
ENTITY_EVENTS = "entity_traffic"
EXPIRED_IDS = "departed"
EXPIRED_EVENTS = "expired_events"
UNREPORTED_IDS = "unreported_ids"
TIMED_LABELS = "timed_labels"
EARLY_LABELS = "early_labels"
BATCH = "batch"
BATCH_SLOTS = "batch_slots"
BATCH_GROUPS = "batch_groups"
BATCH_GRADIENT = "batch_gradient"
GUARD_STATE = "watch"
COLLECTED_CANARIES = "gathering"
ACTIVE_CANARIES = "canaries"
FEATURE_NAMES = "sightings"
MISSING_COUNTS = "missing"
CATEGORIES = "categories"
CATEGORY_CODES = "category_codes"
REFIT_SCHEDULE = "refit_schedule"
# A tree sample is stored as "<sample>.<part>".
TREE_SAMPLE, REFIT_SAMPLE = "tree_sample", "refit_sample"
SAMPLE_HEADER, SAMPLE_ENTRIES, SAMPLE_VALUES = "header", "entries", "values"

# The guard's two copies of the learned state are stored as "<prefix>.<name>".
GOOD_COPY = "good"
LATEST_COPY = "latest"
