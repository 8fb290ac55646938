/* The part of libnvidia-ml that the NVML meter calls, with cards of a known draw. Tests edit `cards` in place. */
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { OK, UNINITIALIZED, INVALID, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, GPU_IS_LOST = 15 };
typedef struct { unsigned watts, bus, model, pid, has_counter, is_sliced, is_forbidden, is_lost; } Card;
typedef struct { char legacy_id[16]; unsigned domain, bus, device; } Pci;

Card cards[3] = {{100, 0x30, 1, 1, 1}, {200, 0x10, 1, 1, 1}, {400, 0x20, 1, 1, 1}};
int init_status, users;
static Card slice; /* Of the last card. */

int nvmlInitWithFlags(unsigned flags) { users += !init_status; return init_status; }
int nvmlShutdown(void) { users--; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return users ? OK : UNINITIALIZED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
  *card = &cards[index];
  return cards[index].is_forbidden ? NO_PERMISSION : OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Card **card) { *card = &slice; return strcmp(uuid, "MIG-5") ? NOT_FOUND : OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Card *mig, Card **card) { *card = &cards[2]; return mig == &slice ? OK : INVALID; }
int nvmlDeviceGetUUID(Card *card, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-%u-aa", card->watts); return OK; }
int nvmlDeviceGetName(Card *card, char *name, unsigned size) { snprintf(name, size, "Model %u", card->model); return OK; }
int nvmlDeviceGetPciInfo_v3(Card *card, Pci *pci) { pci->bus = card->bus; return OK; }
int nvmlDeviceGetMigMode(Card *card, unsigned *now, unsigned *next) { *now = *next = 1; return card->is_sliced ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *count, unsigned *first_pid) {
  unsigned room = *count;
  if (card->is_sliced) return NO_PERMISSION;
  if ((*count = card->pid != 0) > room) return TOO_SMALL;
  if (*count) *first_pid = card->pid;
  return OK;
}
int nvmlDeviceGetPowerUsage(Card *card, unsigned *mw) { *mw = card->watts * 1000; return card->is_lost ? GPU_IS_LOST : OK; }
int nvmlDeviceGetTotalEnergyConsumption(Card *card, unsigned long long *mj) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *mj = (1ULL << 40) + card->watts * 100ULL * (now.tv_sec * 10 + now.tv_nsec / 100000000); /* It moves every 100 ms. */
  return card->is_lost ? GPU_IS_LOST : card->has_counter ? OK : NOT_SUPPORTED;
}
