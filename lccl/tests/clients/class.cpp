// Calls liblcal.so as ATB does, through a declaration of its class. It names no symbol, so the
// compiler confirms the mangled names and the calling convention that the crate relies on.
#include <acl/acl.h>
#include <hccl/hccl_types.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace Lcal {
class LcalComm;
enum class LcalType { ALL_REDUCE = 1, REDUCE_SCATTER = 2 };

class Lccl {
public:
    explicit Lccl(LcalComm *comm);
    ~Lccl();
    uint32_t GetBlockNum(LcalType type, uint32_t ranks, int64_t bytes, int local, uint32_t flags) const;
    int AllReduce(void *send, void *recv, int64_t count, HcclDataType type, HcclReduceOp op,
                  aclrtStream stream, HcclDataType output = HCCL_DATA_TYPE_RESERVED,
                  const void *scale = nullptr, int64_t scales = 0, const void *offset = nullptr) const;
    int All2All(void *send, void *recv, int64_t count, HcclDataType type, aclrtStream stream) const;
    int All2All(void *send, void *recv, int64_t count, int burst, int stride, HcclDataType type,
                aclrtStream stream) const;

    LcalComm *comm;
    int rank;
    int size;
};
static_assert(sizeof(Lccl) == 16);
} // namespace Lcal

extern "C" {
int LcalCommInitAll(uint32_t count, int32_t *devices, void **comms);
int LcalGetCommArgsDev(void *comm, uint8_t *&arguments);
int LcclAllGather(void *send, void *recv, int64_t count, HcclDataType type, void *comm, aclrtStream stream);
int LcclCommDestroy(void *comm);
}

#define REQUIRE(condition)                                                         \
    if (!(condition)) {                                                            \
        const char *why = aclGetRecentErrMsg();                                    \
        std::fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, why ? why : ""); \
        std::_Exit(1);                                                             \
    }

using Ints = std::vector<int32_t>;
// The bits of f16 values.
using Halves = std::vector<uint16_t>;
constexpr uint16_t HALF = 0x3800, ONE = 0x3c00, TWO = 0x4000, THREE = 0x4200, FOUR = 0x4400;

template <typename T> void *upload(const std::vector<T> &values) {
    void *memory = nullptr;
    size_t bytes = values.size() * sizeof(T);
    REQUIRE(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST) == 0);
    REQUIRE(aclrtMemcpy(memory, bytes, values.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE) == 0);
    return memory;
}

template <typename T> bool holds(aclrtStream stream, void *memory, const std::vector<T> &wanted) {
    std::vector<T> got(wanted.size());
    size_t bytes = got.size() * sizeof(T);
    REQUIRE(aclrtSynchronizeStreamWithTimeout(stream, 60000) == 0);
    REQUIRE(aclrtMemcpy(got.data(), bytes, memory, bytes, ACL_MEMCPY_DEVICE_TO_HOST) == 0);
    return got == wanted;
}

void be_rank(int rank, void *comm) {
    aclrtStream stream = nullptr;
    REQUIRE(aclrtSetDevice(rank) == 0 && aclrtCreateStream(&stream) == 0);
    const Lcal::Lccl lccl(static_cast<Lcal::LcalComm *>(comm));
    REQUIRE(lccl.comm == comm && lccl.rank == rank && lccl.size == 2);
    uint8_t *arguments = nullptr;
    REQUIRE(LcalGetCommArgsDev(comm, arguments) == 0 && holds(stream, arguments, Ints{rank, rank, 2, 2}));

    REQUIRE(lccl.GetBlockNum(Lcal::LcalType::ALL_REDUCE, 7, 64 << 20, 8, 4) == 21);
    REQUIRE(lccl.GetBlockNum(Lcal::LcalType::REDUCE_SCATTER, 8, (256 << 10) + 1, 8, 4) == 36);

    const HcclDataType i32 = HCCL_DATA_TYPE_INT32;
    void *x = upload(rank == 0 ? Ints{0, 1, 2, 3} : Ints{10, 11, 12, 13}), *y = upload(Ints(8));
    REQUIRE(lccl.AllReduce(x, y, 4, i32, HCCL_REDUCE_SUM, stream) == 0);
    REQUIRE(holds(stream, y, Ints{10, 12, 14, 16}));
    REQUIRE(lccl.AllReduce(x, y, 4, i32, HCCL_REDUCE_PROD, stream) == -1);
    REQUIRE(lccl.All2All(x, y, 4, i32, stream) == 0);
    REQUIRE(holds(stream, y, rank == 0 ? Ints{0, 1, 10, 11} : Ints{2, 3, 12, 13}));
    REQUIRE(lccl.All2All(x, y, 4, 1, 2, i32, stream) == 0);
    REQUIRE(holds(stream, y, rank == 0 ? Ints{0, 2, 10, 12} : Ints{1, 3, 11, 13}));
    REQUIRE(LcclAllGather(x, y, 4, i32, comm, stream) == 0);
    REQUIRE(holds(stream, y, Ints{0, 1, 2, 3, 10, 11, 12, 13}));

    // These last arguments travel on the stack.
    void *bytes = upload(rank == 0 ? std::vector<int8_t>{1, -2} : std::vector<int8_t>{3, 4});
    void *scale = upload(Halves{HALF}), *offset = upload(Halves{ONE});
    auto quantized = [&](void *added) {
        return lccl.AllReduce(bytes, y, 2, HCCL_DATA_TYPE_INT8, HCCL_REDUCE_SUM, stream,
                              HCCL_DATA_TYPE_FP16, scale, 1, added);
    };
    REQUIRE(quantized(offset) == 0 && holds(stream, y, Halves{THREE, TWO}));
    REQUIRE(quantized(nullptr) == 0 && holds(stream, y, Halves{FOUR, TWO}));
}

int main() {
    int32_t devices[] = {0, 1};
    void *comms[2] = {};
    REQUIRE(aclInit(nullptr) == 0 && LcalCommInitAll(2, devices, comms) == 0);
    std::thread peer(be_rank, 1, comms[1]);
    be_rank(0, comms[0]);
    peer.join();
    REQUIRE(LcclCommDestroy(comms[0]) == 0 && LcclCommDestroy(comms[1]) == 0);
    std::puts("the class's methods gave the right results");
}
