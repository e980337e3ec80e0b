/* The calls that rn50 makes into libcuda and libnvidia-ml, with their documented signatures.
   Of its four cards, 1 has memory errors, 2 is too hot and 3 is in use. They link up in pairs. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long long u64;
static int cards[4] = {0, 1, 2, 3};

int cuInit(unsigned flags) { return getenv("FAKE_STATUS") ? atoi(getenv("FAKE_STATUS")) : 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuDeviceGetCount(int *count) { *count = 4; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int length, int device) { strncpy(name, "NVIDIA H100 80GB HBM3", length); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0xa0 + device, 16); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 75 ? 9 : 0; return 0; }

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *version, unsigned length) { strncpy(version, "550.54.15", length); return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, int **card) {
  if (strlen(uuid) != 40 || strncmp(uuid, "GPU-a", 5)) return 6; /* NVML_ERROR_NOT_FOUND */
  *card = &cards[uuid[5] - '0'];
  return 0;
}
int nvmlDeviceGetPciInfo_v3(int *card, char *info) { sprintf(info + 36, "00000000:%02X:00.0", 0x1A + *card); return 0; }
int nvmlDeviceGetTotalEccErrors(int *card, int type, int counter, u64 *count) { *count = *card == 1 && type == 1 ? 3 : 0; return 0; }
int nvmlDeviceGetRemappedRows(int *card, unsigned *a, unsigned *b, unsigned *c, unsigned *d) { return 3; /* NOT_SUPPORTED */ }
int nvmlDeviceGetCurrentClocksThrottleReasons(int *card, u64 *reasons) { *reasons = *card == 2 ? 0x48 : 0x4; return 0; }
int nvmlDeviceGetMemoryInfo(int *card, u64 *memory) { memory[0] = 80; memory[2] = *card == 3 ? 40 : 1; return 0; }
int nvmlDeviceGetP2PStatus(int *a, int *b, int index, int *status) { *status = *a / 2 == *b / 2 ? 0 : 1; return 0; }
