//! ACL, HCCL and LCCL on the CPU, behind their C ABI.
