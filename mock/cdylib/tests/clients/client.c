/* A process per rank, in the common subset of C and C++. It includes only the vendor's names. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "acl/acl.h"
#include "hccl/hccl.h"

enum { RANKS = 3, COUNT = 1000, BYTES = COUNT * sizeof(int32_t) };

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition), exit(1)

#define CHECK(call) check((int)(call), #call)

static void check(int code, const char *call) {
    if (code == 0) return;
    const char *message = aclGetRecentErrMsg();
    fprintf(stderr, "%s: %d: %s\n", call, code, message ? message : "");
    exit(1);
}

static void *upload(int32_t factor) {
    int32_t values[COUNT];
    void *buffer;
    for (int i = 0; i < COUNT; i++) values[i] = factor * i;
    CHECK(aclrtMalloc(&buffer, BYTES, ACL_MEM_MALLOC_HUGE_FIRST));
    CHECK(aclrtMemcpy(buffer, BYTES, values, BYTES, ACL_MEMCPY_HOST_TO_DEVICE));
    return buffer;
}

static void expect(void *buffer, int32_t factor) {
    int32_t values[COUNT];
    CHECK(aclrtMemcpy(values, BYTES, buffer, BYTES, ACL_MEMCPY_DEVICE_TO_HOST));
    for (int i = 0; i < COUNT; i++) REQUIRE(values[i] == factor * i);
}

/* Rank 0 writes the root info to `channel` once for each of the others. */
static HcclComm join(int rank, const int channel[2]) {
    HcclRootInfo root;
    HcclCommConfig config;
    HcclComm comm;
    if (rank == 0) {
        CHECK(HcclGetRootInfo(&root));
        for (int i = 1; i < RANKS; i++) REQUIRE(write(channel[1], &root, sizeof root) == sizeof root);
    } else {
        REQUIRE(read(channel[0], &root, sizeof root) == sizeof root);
    }
    HcclCommConfigInit(&config);
    strcpy(config.hcclCommName, "client");
    CHECK(HcclCommInitRootInfoConfig(RANKS, &root, rank, &config, &comm));
    return comm;
}

static void run(int rank, const int channel[2]) {
    const HcclDataType type = HCCL_DATA_TYPE_INT32;
    const uint32_t next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
    aclrtStream stream;
    CHECK(aclInit(NULL));
    CHECK(aclrtSetDevice(rank));
    CHECK(aclrtCreateStream(&stream));
    HcclComm comm = join(rank, channel);
    void *own = upload(rank + 1), *sum = upload(0), *passed = upload(0);

    HcclSendRecvItem ring[] = {{HCCL_SEND, own, COUNT, type, next},
                               {HCCL_RECV, passed, COUNT, type, previous}};
    CHECK(HcclAllReduce(own, sum, COUNT, type, HCCL_REDUCE_SUM, comm, stream));
    CHECK(HcclBatchSendRecv(ring, 2, comm, stream));
    CHECK(aclrtSynchronizeStream(stream));
    expect(sum, 1 + 2 + 3);
    expect(passed, previous + 1);

    /* A call that the mock does not model. */
    REQUIRE(HcclCommSuspend(comm) == HCCL_E_NOT_SUPPORT);
    REQUIRE(strstr(aclGetRecentErrMsg(), "HcclCommSuspend: the mock does not model"));

    /* Hardware would corrupt memory here. libascendcl tells why libhccl refuses. */
    REQUIRE(HcclAllReduce(own, sum, COUNT + 1, type, HCCL_REDUCE_SUM, comm, stream) == HCCL_E_PARA);
    REQUIRE(strstr(aclGetRecentErrMsg(), "overrun their allocation"));

    CHECK(HcclCommDestroy(comm));
    CHECK(aclrtFree(own));
    CHECK(aclrtFree(sum));
    CHECK(aclrtFree(passed));
    CHECK(aclrtDestroyStream(stream));
    CHECK(aclrtResetDevice(rank));
    CHECK(aclFinalize());
}

int main(void) {
    int channel[2], status, failed = 0;
    /* A packet socket, so that each reader gets one whole root info. */
    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel) == 0);
    for (int rank = 0; rank < RANKS; rank++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child == 0) return run(rank, channel), 0;
    }
    while (wait(&status) > 0) failed |= status != 0;
    if (!failed) printf("%d ranks agree\n", RANKS);
    return failed;
}
