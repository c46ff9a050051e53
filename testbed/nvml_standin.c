/* A stand-in for libnvidia-ml.so.1. Every call rereads the folder $NVML_STANDIN, where the file
 * "N.key" holds one property of device N, so a test can inject a fault at any time.
 * Devices from 100 up are MIG instances: 100 * (GPU + 1) + instance. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <unistd.h>

enum { OK, UNINITIALISED, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NOT_LOADED = 9, TIMEOUT = 10, LOST = 15 };
enum { NO_ATTACH = 2, RECOVERY_ACTION = 230, UNKNOWN = 999 };
typedef unsigned long long u64;
typedef struct { unsigned id, scope; long long times[2]; int type, code; u64 value; } field;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } process;
typedef struct { char legacy[16]; unsigned numbers[5]; char bus[32]; } pci;
typedef struct { long device; u64 type, data; unsigned gpu_instance, compute_instance; } event;
typedef struct { long offset; u64 registered; } event_set;

static FILE *property(long device, const char *key) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld.%s", getenv("NVML_STANDIN"), device - 1, key);
    return fopen(path, "r");
}

static int text(long device, const char *key, char *out, int size) {
    FILE *file = property(device, key);
    int found = file && fgets(out, size, file);
    if (file) fclose(file);
    return found;
}

static u64 number(long device, const char *key) {
    char digits[32];
    return text(device, key, digits, sizeof digits) ? strtoull(digits, NULL, 10) : 0;
}

static int fault(long device) {
    while (number(device, "hang")) usleep(50000);
    if (number(device, "crash")) raise(SIGKILL);
    return number(device, "lost") ? LOST : OK;
}

#define DEVICE if (fault(device)) return LOST
#define OPTIONAL DEVICE; if (number(device, "unsupported")) return NOT_SUPPORTED

/* As the driver does with /dev/nvidiaN, this keeps a file open until NVML is shut down. */
static FILE *opened[100];
static void attach(unsigned index) {
    if (!opened[index]) sleep(number(index + 1, "waking_s")); /* Without persistence mode. */
    if (!opened[index]) opened[index] = property(index + 1, "device");
    FILE *log = fopen(getenv("NVML_STANDIN_OPENS") ?: "/dev/null", "a");
    if (log) fprintf(log, "%u %d\n", index, getpid()), fclose(log);
}

/* Recent drivers leave a thread and a descriptor behind. */
static void *wait_for_ever(void *unused) { for (;;) pause(); }
static int initialisations, has_thread;

int nvmlInitWithFlags(unsigned flags) {
    pthread_t thread;
    if (number(1, "thread") && !has_thread++) eventfd(0, 0), pthread_create(&thread, 0, wait_for_ever, 0);
    if (number(1, "unloaded")) return NOT_LOADED;
    /* A container that has lost its GPUs may not open this. */
    if (!access("/dev/nvidiactl", F_OK) && access("/dev/nvidiactl", R_OK)) return UNKNOWN;
    for (unsigned index = 0; !(flags & NO_ATTACH) && index < number(1, "count"); index++) attach(index);
    initialisations++;
    return OK;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) {
    if (!initialisations) return UNINITIALISED;
    if (--initialisations) return OK;
    for (int index = 0; index < 100; index++)
        if (opened[index]) fclose(opened[index]), opened[index] = NULL;
    return OK;
}
const char *nvmlErrorString(int code) { return code == LOST ? "GPU is lost" : "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "580.0"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = number(1, "count");
    return initialisations ? OK : UNINITIALISED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *out) {
    attach(index);
    return fault(*out = index + 1);
}

int nvmlDeviceGetIndex(long device, unsigned *out) { *out = device - 1; return OK; }
int nvmlDeviceGetUUID(long device, char *out, unsigned n) { DEVICE; text(device, "uuid", out, n); return OK; }
int nvmlDeviceGetName(long device, char *out, unsigned n) { DEVICE; text(device, "name", out, n); return OK; }

/* nvmlDeviceGetMemoryInfo_v2 is left out on purpose, as in an older driver. */
int nvmlDeviceGetMemoryInfo(long device, u64 *out) {
    OPTIONAL;
    out[0] = 80ULL << 30, out[2] = number(device, "used_mib") << 20, out[1] = out[0] - out[2];
    return OK;
}

int nvmlDeviceGetUtilizationRates(long device, unsigned *out) {
    OPTIONAL;
    if (device > 100 || number(device, "instances")) return NOT_SUPPORTED;  /* As with MIG. */
    out[0] = out[1] = number(device, "utilisation");
    return OK;
}

int nvmlDeviceGetTotalEccErrors(long device, int kind, int counter, u64 *out) {
    OPTIONAL;
    *out = number(device, "ecc");
    return OK;
}

/* Without a file "N.recovery", the driver is one from before recovery actions. */
int nvmlDeviceGetFieldValues(long device, int count, field *out) {
    char digits[32];
    DEVICE;
    out->code = out->id == RECOVERY_ACTION && text(device, "recovery", digits, sizeof digits) ? OK : NOT_SUPPORTED;
    out->value = number(device, "recovery");
    return OK;
}

int nvmlDeviceGetCpuAffinity(long device, unsigned words, unsigned long *out) {
    OPTIONAL;
    return (out[0] = number(device, "cpu_mask")) ? OK : NOT_SUPPORTED;
}

/* A list of processes is lines "PID MIB". */
static int running(long device, const char *key, unsigned *count, process *out) {
    OPTIONAL;
    FILE *file = property(device, key);
    unsigned room = *count;
    process each = {0};
    for (*count = 0; file && fscanf(file, "%u %llu", &each.pid, &each.memory) == 2; ++*count)
        if (*count < room) each.memory <<= 20, out[*count] = each;
    if (file) fclose(file);
    return *count > room ? TOO_SMALL : OK;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v3(long d, unsigned *n, process *out) { return running(d, "compute", n, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(long d, unsigned *n, process *out) { return running(d, "graphics", n, out); }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(long d, unsigned *n, process *out) { return running(d, "mps", n, out); }
#endif

int nvmlDeviceGetMigMode(long device, unsigned *now, unsigned *pending) {
    OPTIONAL;
    *now = *pending = number(device, "instances") || number(device, "mig_mode");
    return OK;
}

int nvmlDeviceGetGpuInstanceId(long device, unsigned *out) { *out = (device - 1) % 100; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(long device, unsigned *out) { *out = 7; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(long device, unsigned index, long *out) {
    *out = 100 * device + index + 1;
    return index < number(device, "instances") ? OK : NOT_FOUND;
}

int nvmlDeviceGetPciInfo_v3(long device, pci *out) { sprintf(out->bus, "0:%02lx:00.0", device); return OK; }

int nvmlDeviceGetNvLinkState(long device, unsigned link, unsigned *active) {
    char peer[8];
    *active = link == 0 && text(device, "nvlink", peer, sizeof peer);
    return OK;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(long device, unsigned link, pci *out) {
    return nvmlDeviceGetPciInfo_v3(number(device, "nvlink") + 1, out);
}

/* XIDs are lines "GPU XID INSTANCE" in the file "0.xids". A set sees those written after it was made. */
int nvmlEventSetCreate(event_set **out) {
    FILE *file = property(1, "xids");
    fseek(file, 0, SEEK_END);
    *out = calloc(1, sizeof **out);
    (*out)->offset = ftell(file);
    fclose(file);
    return OK;
}

int nvmlDeviceRegisterEvents(long device, u64 mask, event_set *set) {
    char path[4096];
    OPTIONAL;
    set->registered |= 1ULL << (device - 1);
    snprintf(path, sizeof path, "%s/%ld.watched", getenv("NVML_STANDIN"), device - 1);
    FILE *file = fopen(path, "a"); /* It may be another user's. */
    if (file) fputc('.', file), fclose(file);
    return OK;
}

int nvmlEventSetWait_v2(event_set *set, event *out, unsigned wait_ms) {
    /* Asleep until there is an event, as the driver is. */
    static struct pollfd changes = {-1, POLLIN};
    char buffer[4096];
    if (changes.fd < 0) {
        snprintf(buffer, sizeof buffer, "%s/0.xids", getenv("NVML_STANDIN"));
        inotify_add_watch(changes.fd = inotify_init(), buffer, IN_MODIFY);
    }
    for (;;) {
        FILE *file = property(1, "xids");
        long gpu;
        fseek(file, set->offset, SEEK_SET);
        int found = fscanf(file, "%ld %llu %u\n", &gpu, &out->data, &out->gpu_instance) == 3;
        if (found) set->offset = ftell(file);
        fclose(file);
        if (found && set->registered >> gpu & 1) return out->device = gpu + 1, out->type = 8, OK;
        if (found) continue;
        if (poll(&changes, 1, wait_ms) < 1 || read(changes.fd, buffer, sizeof buffer) < 1) return TIMEOUT;
    }
}
