/* A liblcal.so with no C++ method, which hands the rest on to the mock's library.
 * None of these calls has more than seven arguments, and each fits a register. */
#define FORWARD(name)                                                    \
    int hccl_mock_##name(long, long, long, long, long, long, long);      \
    int name(long a, long b, long c, long d, long e, long f, long g) {   \
        return hccl_mock_##name(a, b, c, d, e, f, g);                    \
    }

FORWARD(LcalCommInitRankLocal)
FORWARD(LcalCommInitRankWithDomain)
FORWARD(LcalCommInitThread)
#ifndef NO_QUERIES
FORWARD(LcalGetCommArgsDev)
FORWARD(LcalGetCommArgsHost)
#endif
FORWARD(LcclAllGather)
FORWARD(LcclAllReduce)
FORWARD(LcclBroadcast)
FORWARD(LcclCommDestroy)
FORWARD(LcclReduceScatter)
