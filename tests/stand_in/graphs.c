/* Part of driver.c. As the real driver does, it refuses a wait in a conditional node's body, and an update that changes
 * a graph's shape. An executable graph is a copy of the nodes, in the order in which they run. */
int cuStreamBeginCapture_v2(void *handle, int mode) { return find(handle, 0)->capturing = calloc(1, sizeof(graph)), 0; }
int cuStreamEndCapture(void *handle, graph **made) {
    stream *target = find(handle, 0);
    *made = target->capturing;
    target->capturing = NULL;
    return target->is_capture_spoiled ? CAPTURE_INVALIDATED : 0;
}
int cuStreamIsCapturing(void *handle, int *status) { return *status = find(handle, 0)->capturing != NULL, 0; }

void stand_in_add_conditional(graph *owner, graph *body) { add_node(owner, CONDITIONAL_NODE)->body = body; }
void stand_in_append(graph *owner, graph *other) {
    for (size_t i = 0; i < other->count; i++) (owner->nodes[owner->count++] = other->nodes[i])->owner = owner;
}

int cuGraphGetNodes(graph *owner, node **nodes, size_t *count) {
    if (nodes) memcpy(nodes, owner->nodes, owner->count * sizeof *nodes);
    return *count = owner->count, 0;
}
int cuGraphNodeGetType(node *each, int *type) { return *type = each->type, 0; }
int cuGraphNodeGetDependencies(node *each, node **earlier, size_t *count) { return *count = 0; }
int cuGraphNodeGetDependencies_v2(node *each, node **earlier, void *edges, size_t *count) { return *count = 0; }
int cuGraphAddDependencies(graph *owner, node **from, node **to, size_t count) { return (*from)->before = *to, 0; }
int cuGraphKernelNodeGetParams_v2(node *each, void *parameters) {
    struct {
        const void *function;
        unsigned shape[7];
    } launch = {each->operations[0].source, {1, 1, 1, 1, 1, 1, 0}};
    return memcpy(parameters, &launch, sizeof launch), 0;
}

typedef struct {
    void *context;
    unsigned count;
    memory_operation *operations;
} memory_node;

int cuGraphAddBatchMemOpNode(node **made, graph *owner, node **earlier, size_t count, memory_node *contents) {
    *made = add_node(owner, MEMORY_OPERATION_NODE);
    for (unsigned i = 0; i < contents->count; i++)
        (*made)->operations[(*made)->count++] = from_memory_operation(&contents->operations[i]);
    return 0;
}
int cuGraphDestroyNode(node *each) {
    graph *owner = each->owner;
    size_t kept = 0;
    for (size_t i = 0; i < owner->count; i++)
        if (owner->nodes[i] != each) owner->nodes[kept++] = owner->nodes[i];
    return owner->count = kept, 0;
}

static int flatten(graph *flat, graph *source, int is_body) {
    for (size_t i = 0; i < source->count; i++) {
        node *each = source->nodes[i];
        if (is_body && each->type == MEMORY_OPERATION_NODE) return NOT_SUPPORTED;
        for (size_t j = 0; j < source->count; j++)
            if (source->nodes[j]->before == each) *add_node(flat, 0) = *source->nodes[j];
        if (!each->before) *add_node(flat, 0) = *each;
        if (each->body && flatten(flat, each->body, 1)) return NOT_SUPPORTED;
    }
    return 0;
}
int cuGraphInstantiateWithFlags(graph **made, graph *source, uint64_t flags) {
    return take_for("graph") ?: flatten(*made = calloc(1, sizeof **made), source, 0);
}
int cuGraphExecUpdate_v2(graph *executable, graph *source, void *outcome) {
    graph flat = {0};
    if (flatten(&flat, source, 0) || flat.count != executable->count) return UPDATE_FAILURE;
    for (size_t i = 0; i < flat.count; i++)
        if (flat.nodes[i]->type != executable->nodes[i]->type) return UPDATE_FAILURE;
    return *executable = flat, 0;
}
int cuGraphLaunch(graph *executable, void *handle) {
    for (size_t i = 0; i < executable->count; i++)
        for (int j = 0; j < executable->nodes[i]->count; j++) push(find(handle, 0), executable->nodes[i]->operations[j]);
    return 0;
}
