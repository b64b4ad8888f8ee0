/* Connects to HOST PORT. Prints each of two messages, and answers in kind with its immediate + 1. */
#include <arpa/inet.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

/* Private data, both ways. Both ends are on one machine, so it is in host order. */
struct window { uint64_t address, rkey; };

int main(int argc, char **argv)
{
	static char buffer[8];
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP }, *server;
	struct ibv_qp_init_attr attributes = { .cap = { 2, 2, 1, 1 }, .sq_sig_all = 1 };
	struct rdma_cm_id *id;
	struct ibv_mr *region;

	MUST(argc == 3 && !rdma_getaddrinfo(argv[1], argv[2], &hints, &server));
	MUST(!rdma_create_ep(&id, server, NULL, &attributes));
	MUST(region = rdma_reg_write(id, buffer, sizeof buffer));
	for (int i = 0; i < 2; i++)
		MUST(!rdma_post_recv(id, NULL, buffer, sizeof buffer, region));

	struct window near = { (uintptr_t)buffer, region->rkey }, far;
	struct rdma_conn_param parameters = {
		.private_data = &near, .private_data_len = sizeof near,
		.retry_count = 7, .rnr_retry_count = 7,
	};
	MUST(!rdma_connect(id, &parameters));
	far = *(const struct window *)id->event->param.conn.private_data;

	for (int i = 0; i < 2; i++) {
		struct ibv_wc wc;
		MUST(rdma_get_recv_comp(id, &wc) == 1 && !wc.status && wc.wc_flags & IBV_WC_WITH_IMM);
		int is_write = wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
		uint32_t value = ntohl(wc.imm_data);
		printf("%s %.*s %08x\n", is_write ? "WRITE" : "SEND", (int)wc.byte_len, buffer, value);

		struct ibv_sge element = { (uintptr_t)buffer, wc.byte_len, region->lkey };
		struct ibv_send_wr *bad, answer = {
			.sg_list = &element, .num_sge = 1, .imm_data = htonl(value + 1),
			.opcode = is_write ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_SEND_WITH_IMM,
			.wr.rdma = { far.address, far.rkey },
		};
		MUST(!ibv_post_send(id->qp, &answer, &bad));
		MUST(rdma_get_send_comp(id, &wc) == 1 && !wc.status);
	}
	return rdma_disconnect(id);
}
