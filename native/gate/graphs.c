/* The waits are in a program's graph only while the driver instantiates it, or updates an executable graph from it.
 * So the program never meets them, and a graph that it nests in a conditional node, where no wait may stand, has none.
 * An update must find the shape that was instantiated, so the places of the waits are kept. */
#include "graphs.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "driver/wrap.h"
#include "swap.h"
#include "task.h"

#define UNKNOWN_NODE_NS (GATE_STRIDE_NS / 4)
#define DEVICE_LAUNCH_FLAG 4u

enum node_type { KERNEL = 0, COPY = 1, FILL = 2, CHILD_GRAPH = 4, ALLOCATION = 10, FREE = 11, CONDITIONAL = 13 };

typedef struct {
    CUfunction function;
    unsigned grid[3], block[3], shared_bytes;
    void **values, **extra;
    CUfunction kernel;
    CUcontext context;
} kernel_node;

typedef struct {
    CUcontext context;
    unsigned count;
    CUstreamMemOp *operations;
    unsigned flags;
} wait_node;

typedef struct {
    size_t before;    /* the index of a node */
    uint64_t cost_ns; /* of that node */
    CUgraphNode added;
} planned_wait;

typedef struct {
    CUgraphExec graph;
    CUcontext context;
    uint64_t key, length_ns;
    size_t node_count, wait_count;
    planned_wait waits[];
} plan;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *plans;
static _Atomic uint64_t plan_count;

static int compare(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const plan *)left)->graph, b = (uintptr_t)((const plan *)right)->graph;
    return (a > b) - (a < b);
}

static plan *plan_of(CUgraphExec graph) {
    pthread_mutex_lock(&lock);
    plan **found = tfind(&(plan){.graph = graph}, &plans, compare);
    plan *kept = found ? *found : NULL;
    pthread_mutex_unlock(&lock);
    return kept;
}

static void forget(CUgraphExec graph) {
    plan *kept = plan_of(graph);
    if (!kept) return;
    pthread_mutex_lock(&lock);
    tdelete(kept, &plans, compare);
    pthread_mutex_unlock(&lock);
    free(kept);
}

static void keep(plan *made, CUgraphExec graph) {
    forget(graph); /* an earlier one went with its context */
    made->graph = graph;
    pthread_mutex_lock(&lock);
    tsearch(made, &plans, compare);
    pthread_mutex_unlock(&lock);
}

gate_work graphs_work(CUgraphExec graph) {
    const plan *kept = plan_of(graph);
    if (!kept) return (gate_work){.key = GATE_UNTIMED};
    return kept->wait_count ? (gate_work){.self_gated_ns = kept->length_ns} : (gate_work){.key = kept->key};
}

/* In the order in which they were added. The caller frees them. */
static CUgraphNode *nodes_of(CUgraph graph, size_t *count) {
    *count = 0;
    if (DRIVER(cuGraphGetNodes, (CUgraph, CUgraphNode *, size_t *), graph, NULL, count) || !*count) return NULL;
    CUgraphNode *nodes = calloc(*count, sizeof *nodes);
    if (!nodes || DRIVER(cuGraphGetNodes, (CUgraph, CUgraphNode *, size_t *), graph, nodes, count)) *count = 0;
    return nodes;
}

/* The program may have launched it by either of its two handles. */
static uint64_t kernel_ns(CUgraphNode node, uint64_t *last_key) {
    kernel_node launch = {0};
    if (DRIVER(cuGraphKernelNodeGetParams_v2, (CUgraphNode, kernel_node *), node, &launch)) return UNKNOWN_NODE_NS;
    const CUfunction handles[] = {launch.kernel, launch.function};
    for (unsigned i = 0; i < 2; i++) {
        launch_key key = {timing_kernel_key(handles[i], launch.grid, launch.block, launch.shared_bytes), *last_key, 0};
        uint64_t length_ns = handles[i] ? timing_recall_ns(key) : 0;
        if (!length_ns) continue;
        *last_key = key.own;
        return length_ns;
    }
    return UNKNOWN_NODE_NS;
}

static plan *make_plan(CUgraph graph, uint64_t flags) {
    CUcontext context = gate_context(CU_STREAM_LEGACY);
    if (!context) return NULL;
    size_t count;
    CUgraphNode *nodes = nodes_of(graph, &count);
    plan *made = calloc(1, sizeof *made + count * sizeof *made->waits);
    if (made) *made = (plan){.context = context, .key = timing_hash(1, ++plan_count) | 1, .node_count = count};
    bool may_have_waits = !(flags & DEVICE_LAUNCH_FLAG);
    uint64_t since_wait_ns = 0, last_key = 0;
    for (size_t i = 0; made && i < count; i++) {
        int type = -1;
        DRIVER(cuGraphNodeGetType, (CUgraphNode, int *), nodes[i], &type);
        may_have_waits &= type != ALLOCATION && type != FREE; /* no node can be taken out of such a graph */
        uint64_t cost_ns = 0;
        if (type == KERNEL) cost_ns = kernel_ns(nodes[i], &last_key);
        if (type == COPY || type == FILL || type == CHILD_GRAPH) cost_ns = UNKNOWN_NODE_NS;
        if (type == CONDITIONAL) cost_ns = GATE_STRIDE_NS;
        if (cost_ns && since_wait_ns + cost_ns > GATE_STRIDE_NS) {
            made->waits[made->wait_count++] = (planned_wait){.before = i, .cost_ns = cost_ns};
            since_wait_ns = 0;
        }
        since_wait_ns += cost_ns;
        made->length_ns += cost_ns;
    }
    if (made && !may_have_waits) made->wait_count = 0;
    free(nodes);
    return made;
}

/* The node keeps its own edges, so taking the wait out again restores the graph. */
static void add_wait(CUgraph graph, CUcontext context, CUgraphNode node, planned_wait *wait) {
    size_t count = 0;
    DRIVER(cuGraphNodeGetDependencies_v2, (CUgraphNode, CUgraphNode *, void *, size_t *), node, NULL, NULL, &count);
    CUgraphNode *earlier = calloc(count + 1, sizeof *earlier);
    CUstreamMemOp operations[GATE_MOST_OPERATIONS];
    uint32_t place = (uint32_t)wait->before;
    wait_node contents = {.context = context, .operations = operations};
    contents.count = gate_write_wait(operations, &task.slot->lanes[0], fr_mark(place, FR_MARK_WAITING_ELSEWHERE),
                                     fr_mark(place, FR_MARK_RUNNING), wait->cost_ns);
    /* This form refuses a kernel that may start before the one ahead has ended, which a wait would undo. */
    bool is_added =
        earlier &&
        !DRIVER(cuGraphNodeGetDependencies, (CUgraphNode, CUgraphNode *, size_t *),
                node, count ? earlier : NULL, &count) &&
        !DRIVER(cuGraphAddBatchMemOpNode, (CUgraphNode *, CUgraph, CUgraphNode *, size_t, wait_node *), &wait->added,
                graph, count ? earlier : NULL, count, &contents);
    if (is_added)
        DRIVER(cuGraphAddDependencies, (CUgraph, CUgraphNode *, CUgraphNode *, size_t), graph, &wait->added, &node, 1);
    else wait->added = NULL;
    free(earlier);
}

/* Returns how many it added. A graph of another size gets none, since the driver will refuse it anyway. */
static size_t add_waits(plan *places, CUgraph graph) {
    if (!places || !places->wait_count) return 0;
    size_t count, added = 0;
    CUgraphNode *nodes = nodes_of(graph, &count);
    for (size_t i = 0; count == places->node_count && i < places->wait_count; i++) {
        add_wait(graph, places->context, nodes[places->waits[i].before], &places->waits[i]);
        added += places->waits[i].added != NULL;
    }
    free(nodes);
    return added;
}

static void remove_waits(plan *places) {
    for (size_t i = places ? places->wait_count : 0; i-- > 0;) {
        if (places->waits[i].added) DRIVER(cuGraphDestroyNode, (CUgraphNode), places->waits[i].added);
        places->waits[i].added = NULL;
    }
}

/* A graph that the driver refuses with waits is tried again without. */
#define INSTANTIATE(flags, arguments)                                       \
    plan *places = make_plan(graph, flags);                                 \
    size_t added = add_waits(places, graph);                                \
    UNSWAPPED(result = real arguments;)                                     \
    remove_waits(places);                                                   \
    if (places && (!added || result != CUDA_SUCCESS)) places->wait_count = 0; \
    if (added && result != CUDA_SUCCESS) { UNSWAPPED(result = real arguments;) } \
    if (places && result == CUDA_SUCCESS) keep(places, *made);              \
    else free(places);

#define WRAP_WITH_LOG(since, abi)                                                                                     \
    WRAP_PLAIN_SINCE(since, cuGraphInstantiate, abi, \
                     (CUgraphExec *made, CUgraph graph, void *node, char *log, size_t size), \
                     INSTANTIATE(0, (made, graph, node, log, size)))

WRAP_WITH_LOG(10000, );
WRAP_WITH_LOG(11000, _v2);
WRAP_PLAIN(cuGraphInstantiateWithFlags, , (CUgraphExec *made, CUgraph graph, unsigned long long flags),
           INSTANTIATE(flags, (made, graph, flags)));
/* The flags are the first of the parameters. */
WRAP(cuGraphInstantiateWithParams, , _ptsz, (CUgraphExec *made, CUgraph graph, uint64_t *parameters),
     INSTANTIATE(parameters ? *parameters : 0, (made, graph, parameters)));

#define UPDATE(arguments)             \
    plan *places = plan_of(executable); \
    add_waits(places, graph);         \
    UNSWAPPED(result = real arguments;) \
    remove_waits(places);

WRAP_PLAIN(cuGraphExecUpdate, , (CUgraphExec executable, CUgraph graph, void *node, void *outcome),
           UPDATE((executable, graph, node, outcome)));
WRAP_PLAIN_SINCE(12000, cuGraphExecUpdate, _v2, (CUgraphExec executable, CUgraph graph, void *outcome),
                 UPDATE((executable, graph, outcome)));

WRAP_PLAIN(cuGraphExecDestroy, , (CUgraphExec executable), forget(executable); result = real(executable););
