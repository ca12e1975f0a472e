/* Stands in for NVIDIA's library behind the real pynvml: two GPUs, of which the second is hot and has an Xid. */
#include <stdio.h>
#include <stdlib.h>

typedef unsigned long long u64;
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } process;
typedef struct { long device; u64 type, data; unsigned gpu_instance, compute_instance; } event;
enum { SUCCESS = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10 };

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return SUCCESS; }
int nvmlDeviceGetIndex(long device, unsigned *index) { *index = device - 1; return SUCCESS; }
int nvmlDeviceGetUUID(long device, char *text, unsigned size) { snprintf(text, size, "GPU-%ld", device); return SUCCESS; }
int nvmlDeviceGetMemoryInfo(long device, u64 *m) { m[0] = 80e9; m[1] = 20e9; m[2] = 60e9; return SUCCESS; }
int nvmlDeviceGetUtilizationRates(long device, unsigned *use) { use[0] = device == 1 ? 60 : 90; return SUCCESS; }
int nvmlDeviceGetClockInfo(long device, int kind, unsigned *mhz) { *mhz = device == 1 ? 1980 : 900; return SUCCESS; }
int nvmlDeviceGetMaxClockInfo(long device, int kind, unsigned *mhz) { *mhz = 1980; return SUCCESS; }
int nvmlDeviceGetTemperature(long device, int sensor, unsigned *c) { *c = device == 1 ? 55 : 91; return SUCCESS; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long device, u64 *r) { *r = device == 1 ? 0 : 0x48; return SUCCESS; }
int nvmlDeviceGetTotalEccErrors(long device, int kind, int counter, u64 *count) { return NOT_SUPPORTED; }
int nvmlEventSetCreate(long *set) { *set = 1; return SUCCESS; }
int nvmlDeviceRegisterEvents(long device, u64 types, long set) { return SUCCESS; }

int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *count, process *found) {
    *count = 1;
    if (found == NULL) return INSUFFICIENT_SIZE;
    found->pid = device == 2 ? atoi(getenv("JOB_PID")) : 1;
    found->bytes = 59e9;
    return SUCCESS;
}

int nvmlEventSetWait_v2(long set, event *found, unsigned timeout_ms) {
    static int calls;
    if (++calls != 2) return TIMEOUT;
    *found = (event){.device = 2, .type = 8, .data = 79};
    return SUCCESS;
}
