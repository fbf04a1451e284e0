/* The part of Huawei CANN's C ABI that hccl-rs uses, for C and C++, with one header per library.
 * It describes CANN 9.1; older releases lack some of the calls. docs/abi.md says how it is checked. */
#ifndef HCCL_RS_CANN_H
#define HCCL_RS_CANN_H

#include "cann/acl.h"
#include "cann/hccd.h"
#include "cann/hccl.h"
#include "cann/hcomm.h"
#include "cann/lcal.h"
#include "cann/mock.h"
#include "cann/profiler.h"

#endif
