/* The cases of lab_work.py in C, with no event loop: the limit for any binding. */

#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { GID_INDEX = 1, DEPTH = 256, WORD = 8, SINGLES = 64, CHAIN = 1024 };
enum { PAGES = 4096, PAGE = 512, SIZE = PAGES * PAGE, ROUNDS = 3 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

#define CHECK(condition)                                                 \
    do {                                                                 \
        if (!(condition)) {                                              \
            fprintf(stderr, "line %d: not %s\n", __LINE__, #condition);  \
            exit(1);                                                     \
        }                                                                \
    } while (0)

struct end {
    struct ibv_mr *region;
    struct ibv_comp_channel *channel;
    struct ibv_cq *queue;
    struct ibv_qp *pair;
    union ibv_gid gid;
    int armed;
};

static struct end near, far;
static char source[SIZE], target[SIZE];
static struct ibv_send_wr requests[PAGES];
static struct ibv_sge elements[PAGES];

static void open_end(struct end *end, const char *name, char *memory)
{
    struct ibv_device **device = ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_pd *domain;

    CHECK(device);
    while (*device && strcmp(ibv_get_device_name(*device), name))
        device++;
    CHECK(*device && (context = ibv_open_device(*device)));
    CHECK(domain = ibv_alloc_pd(context));
    CHECK(end->region = ibv_reg_mr(domain, memory, SIZE, ACCESS));
    CHECK(end->channel = ibv_create_comp_channel(context));
    CHECK(end->queue = ibv_create_cq(context, DEPTH, NULL, end->channel, 0));
    struct ibv_qp_init_attr attributes = {
        .send_cq = end->queue, .recv_cq = end->queue, .qp_type = IBV_QPT_RC,
        .cap = {DEPTH, 1, 1, 1, 64},
    };
    CHECK(end->pair = ibv_create_qp(domain, &attributes));
    CHECK(!ibv_query_gid(context, 1, GID_INDEX, &end->gid));
}

static void connect_end(struct end *end, const struct end *peer)
{
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ACCESS,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->pair->qp_num, .timeout = 14, .retry_cnt = 7,
        .ah_attr = {.is_global = 1, .port_num = 1,
                    .grh = {.dgid = peer->gid, .sgid_index = GID_INDEX, .hop_limit = 1}},
    };
    CHECK(!ibv_modify_qp(end->pair, &attributes,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attributes.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(end->pair, &attributes,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attributes.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(end->pair, &attributes,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                         IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* An odd stride visits each of a power of two of pages once. */
static int local_offset(int i, int length) { return (length == PAGE ? i * 1237 % PAGES : i) * length; }
static int remote_offset(int i, int length) { return (length == PAGE ? i * 2731 % PAGES : i) * length; }

static void build(int count, int length, int chain)
{
    for (int i = 0; i < count; i++) {
        int last = (i + 1) % chain == 0;
        elements[i] = (struct ibv_sge){
            (uintptr_t)source + local_offset(i, length), length, near.region->lkey};
        requests[i] = (struct ibv_send_wr){
            .next = last ? NULL : &requests[i + 1],
            .sg_list = &elements[i], .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
            .send_flags = (last ? IBV_SEND_SIGNALED : 0) | (length == WORD ? IBV_SEND_INLINE : 0),
            .wr.rdma = {(uintptr_t)target + remote_offset(i, length), far.region->rkey},
        };
    }
}

static void execute(struct ibv_send_wr *chain)
{
    struct ibv_send_wr *refused;
    struct ibv_wc completion;
    struct ibv_cq *queue;
    void *unused;
    int polled;

    CHECK(!ibv_post_send(near.pair, chain, &refused));
    while (!(polled = ibv_poll_cq(near.queue, 1, &completion))) {
        if (near.armed) {
            CHECK(!ibv_get_cq_event(near.channel, &queue, &unused));
            ibv_ack_cq_events(queue, 1);
        } else {
            /* Poll again before sleeping: a completion from before this raises no event. */
            CHECK(!ibv_req_notify_cq(near.queue, 0));
        }
        near.armed = !near.armed;
    }
    CHECK(polled == 1 && completion.status == IBV_WC_SUCCESS);
}

static long instructions(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static int ascending(const void *a, const void *b)
{
    return (*(const long *)a > *(const long *)b) - (*(const long *)a < *(const long *)b);
}

static void measure(const char *name, int count, int length, int chain, int fresh)
{
    long counts[ROUNDS];

    build(count, length, chain);
    for (int round = 0; round < ROUNDS; round++) {
        memset(target, 0, SIZE);
        long start = instructions();
        if (fresh)
            build(count, length, chain);
        for (int i = 0; i < count; i += chain)
            execute(&requests[i]);
        counts[round] = instructions() - start;
        for (int i = 0; i < count; i++)
            CHECK(!memcmp(source + local_offset(i, length), target + remote_offset(i, length), length));
    }
    qsort(counts, ROUNDS, sizeof *counts, ascending);
    printf("{\"library\": \"C\", \"backend\": \"\", \"case\": \"%s\", \"value\": %.1f}\n",
           name, (double)counts[ROUNDS / 2] / count);
}

int main(void)
{
    CHECK(getenv("RDMA_LAB"));
    for (int i = 0; i < SIZE; i++)
        source[i] = rand();
    open_end(&near, "rxe0", source);
    open_end(&far, "rxe1", target);
    connect_end(&near, &far);
    connect_end(&far, &near);
    measure("single", SINGLES, WORD, 1, 1);
    measure("fresh", CHAIN, WORD, DEPTH, 1);
    measure("reused", CHAIN, WORD, DEPTH, 0);
    measure("pages", PAGES, PAGE, DEPTH, 1);
    return 0;
}
