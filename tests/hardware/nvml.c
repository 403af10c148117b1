/* A stand-in for libnvidia-ml.so.1. Every call reads the file that NVML_STANDIN names, which driver.py writes. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9 };
enum { MOST = 16, TEXT = 80 };

/* These three match the formats in driver.py. A MIG instance is a device with a parent. */
struct process { int64_t device, pid, used; char name[TEXT]; };
struct device { int64_t parent, is_forbidden, major, minor, total, reserved; char name[TEXT], uuid[TEXT]; };
static struct {
    int64_t init_error, cuda, devices, processes;
    char version[TEXT];
    struct device device[MOST];
    struct process process[MOST];
} host;

static int load(void) {
    const char *path = getenv("NVML_STANDIN");
    FILE *file = path ? fopen(path, "rb") : NULL;
    if (!file) return NO_DRIVER;
    size_t whole = fread(&host, sizeof host, 1, file);
    fclose(file);
    return whole ? host.init_error : NO_DRIVER;
}

static int text(char *out, unsigned size, const char *value) {
    snprintf(out, size, "%s", value);
    return OK;
}

/* The `wanted`th device with this parent, or NULL. Whole cards have the parent -1. */
static struct device *child(int64_t parent, unsigned wanted) {
    for (int at = 0; at < host.devices; at++)
        if (host.device[at].parent == parent && !wanted--) return &host.device[at];
    return NULL;
}

/* As with the real driver, a process that has ended holds nothing. */
static int holds(const struct process *process, const struct device *device) {
    return process->device == device - host.device && kill(process->pid, 0) == 0;
}

static uint64_t used(const struct device *device) {
    uint64_t sum = 0;
    for (struct process *each = host.process; each < host.process + host.processes; each++)
        if (holds(each, device) && each->used > 0) sum += each->used;
    return sum;
}

int nvmlInitWithFlags(unsigned flags) { return load(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "Unknown Error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(out, size, host.version); }
int nvmlSystemGetCudaDriverVersion(int *out) { return *out = host.cuda, OK; }
int nvmlDeviceGetName(struct device *device, char *out, unsigned size) { return text(out, size, device->name); }
int nvmlDeviceGetUUID(struct device *device, char *out, unsigned size) { return text(out, size, device->uuid); }
int nvmlDeviceGetMaxMigDeviceCount(struct device *device, unsigned *out) { return *out = 7, OK; }

int nvmlSystemGetProcessName(unsigned pid, char *out, unsigned size) {
    for (struct process *each = host.process; each < host.process + host.processes; each++)
        if (each->pid == pid) return text(out, size, each->name);
    return NOT_FOUND;
}

int nvmlDeviceGetCount_v2(unsigned *out) {
    for (*out = 0; child(-1, *out); ++*out) {}
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **out) {
    *out = child(-1, index);
    return !*out ? NOT_FOUND : (*out)->is_forbidden ? NO_PERMISSION : OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(struct device *card, unsigned index, struct device **out) {
    return (*out = child(card - host.device, index)) ? OK : NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, struct device **out) {
    for (*out = host.device; *out < host.device + host.devices; ++*out)
        if (!strcmp((*out)->uuid, uuid)) return OK;
    return NOT_FOUND;
}

int nvmlDeviceGetCudaComputeCapability(struct device *device, int *major, int *minor) {
    return *major = device->major, *minor = device->minor, OK;
}

int nvmlDeviceGetMigMode(struct device *card, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return child(card - host.device, 0) ? OK : NOT_SUPPORTED;
}

struct memory { uint64_t total, free, used; };
struct memory_v2 { unsigned version; uint64_t total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo(struct device *device, struct memory *out) {
    load();
    uint64_t taken = device->reserved + used(device);
    *out = (struct memory){device->total, device->total - taken, taken};
    return device->total ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(struct device *device, struct memory_v2 *out) {
    struct memory first;
    int status = nvmlDeviceGetMemoryInfo(device, &first);
    *out = (struct memory_v2){out->version, first.total, device->reserved, first.free, used(device)};
    return status;
}

struct process_info { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; };

int nvmlDeviceGetComputeRunningProcesses_v3(struct device *device, unsigned *count, struct process_info *out) {
    load();
    unsigned room = *count;
    *count = 0;
    for (struct process *each = host.process; each < host.process + host.processes; each++) {
        if (!holds(each, device)) continue;
        if (*count < room) out[*count] = (struct process_info){each->pid, each->used, -1, -1};
        ++*count;
    }
    return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(struct device *device, unsigned *count, struct process_info *out) {
    return *count = 0, OK;
}
