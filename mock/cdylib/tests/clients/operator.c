/* A custom operator with more arguments than registers. It checks each, and zeroes its output. */
#include <string.h>

#include "aclnnop/aclnn_zero.h"

aclnnStatus aclnnWideGetWorkspaceSize(const aclTensor *absent, const aclTensorList *keys,
                                      const aclIntArray *lengths, int64_t heads, double scale,
                                      int64_t before, char *layout, int8_t mode, bool flag,
                                      float epsilon, aclDataType type, int32_t axis, aclTensor *out,
                                      uint64_t *workspaceSize, aclOpExecutor **executor) {
    if (absent || !keys || !lengths || heads != 8 || scale != 0.125 || before != -(1LL << 40) ||
        strcmp(layout, "BNSD") || mode != -3 || !flag || epsilon != 0.5f || type != ACL_BF16 ||
        axis != -1) {
        return ACLNN_ERR_PARAM_INVALID;
    }
    return aclnnInplaceZeroGetWorkspaceSize(out, workspaceSize, executor);
}

aclnnStatus aclnnWide(void *workspace, uint64_t workspaceSize, aclOpExecutor *executor,
                      aclrtStream stream) {
    return aclnnInplaceZero(workspace, workspaceSize, executor, stream);
}
