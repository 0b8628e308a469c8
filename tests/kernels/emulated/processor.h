// Makes instruction_sets.cpp see a processor with every extension, and a Linux that grants the use of AMX's tiles
// unless EMULATED_AMX_REFUSED is set.
#pragma once

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" {
bool emulated_tiles_are_permitted = false;
}

static long request_permission(long call, long request, long feature) {
  bool is_for_tiles = call == SYS_arch_prctl && request == 0x1023 && feature == 18;
  emulated_tiles_are_permitted = is_for_tiles && !getenv("EMULATED_AMX_REFUSED");
  return emulated_tiles_are_permitted ? 0 : -1;
}

#define syscall request_permission
#define __builtin_cpu_supports(feature) true
