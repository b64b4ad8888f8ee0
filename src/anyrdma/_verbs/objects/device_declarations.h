/* GID tables, asynchronous events and fork protection. */

struct ibv_gid_entry { uint64_t gid[2]; uint32_t gid_index, port_num, gid_type, ndev_ifindex; };

/* The element's other pointers lie where qp does. */
struct ibv_async_event { union { struct ibv_qp *qp; int port_num; } element; int event_type; };

ssize_t _ibv_query_gid_table(
    struct ibv_context *, struct ibv_gid_entry *, size_t, uint32_t, size_t);
int ibv_get_async_event(struct ibv_context *, struct ibv_async_event *);
void ibv_ack_async_event(struct ibv_async_event *);
int ibv_is_fork_initialized(void);
int ibv_fork_init(void);

int rdma_notify(struct rdma_cm_id *, int);
