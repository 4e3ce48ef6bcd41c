"""Builds a stand-in for NVML, whose GPUs a test describes in environment variables."""

import subprocess

from laststep_common import nvml
from tests.support import children

# The declarations follow nvml.h. Of three GPUs, the second has no energy counter and is the one
# that can be made to fail. A file holds the others' counter.
SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
typedef struct Device { unsigned index; } *Handle;
typedef struct {
    unsigned int fieldId, scopeId;
    long long timestamp, latencyUsec;
    enum { UNSIGNED_INT = 1 } valueType;
    enum { SUCCESS, NOT_SUPPORTED = 3 } nvmlReturn;
    union { double dVal; unsigned int uiVal; unsigned long long ullVal; } value;
} FieldValue;
static struct Device devices[] = {{0}, {1}, {2}};
static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
int nvmlInit_v2(void) {
    if (setting("HANGS")) pause();
    return getenv("COUNTER") ? 0 : 9;
}
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Handle *device) {
    *device = &devices[i];
    return i == 1 ? setting("HANDLE_ERROR") : 0;
}
int nvmlDeviceGetUUID(Handle device, char *uuid, unsigned length) {
    snprintf(uuid, length, "GPU-%u", device->index);
    return 0;
}
int nvmlDeviceGetTotalEnergyConsumption(Handle device, unsigned long long *millijoules) {
    if (device->index == 1) return 3;
    FILE *file = fopen(getenv("COUNTER"), "r");
    int found = fscanf(file, "%llu", millijoules);
    fclose(file);
    return found == 1 ? 0 : 999;
}
int nvmlDeviceGetFieldValues(Handle device, int count, FieldValue *field) {
    int is_action = field->fieldId == 230;
    int is_known = is_action ? !setting("OLD_DRIVER") : field->fieldId == 145;
    int value = device->index == 1 ? setting(is_action ? "ACTION" : "REMAP_FAILED") : 0;
    field->valueType = UNSIGNED_INT;
    field->nvmlReturn = is_known ? SUCCESS : NOT_SUPPORTED;
    field->value.uiVal = is_known ? value : 1; /* undefined after an error */
    return 0;
}
"""


def build(folder):
    """Compiles the stand-in into `folder`, under NVML's own name, and returns its path."""
    library = folder / nvml.LIBRARY
    command = [children.find("cc"), "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return library
