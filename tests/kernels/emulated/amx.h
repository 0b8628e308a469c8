// The AMX intrinsics that the kernels use, from their descriptions in Intel's manual. What would fault there aborts here.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "avx512.h"

extern "C" bool emulated_tiles_are_permitted;  // processor.h sets it

namespace {

struct TileFile {
  bool configured;
  int rows[8], row_bytes[8];
  Lanes data[8][16];
};

thread_local TileFile tile_file;

EMULATED void tile_release() { tile_file = {}; }

EMULATED void tile_loadconfig(const void* memory) {
  auto* bytes = static_cast<const uint8_t*>(memory);
  tile_file = {.configured = true, .rows = {}, .row_bytes = {}, .data = {}};
  for (int i = 0; i < 64; i++) {
    bool used = (i >= 16 && i < 32) || (i >= 48 && i < 56);
    if (!used && bytes[i] != (i == 0)) abort();  // palette 1, and zeros
  }
  for (int tile = 0; tile < 8; tile++) {
    int rows = tile_file.rows[tile] = bytes[48 + tile];
    int row_bytes = tile_file.row_bytes[tile] = bytes[16 + 2 * tile] | bytes[17 + 2 * tile] << 8;
    if (rows > 16 || row_bytes > 64 || !rows != !row_bytes) abort();
  }
}

EMULATED Lanes* tile_rows(int tile) {
  if (!emulated_tiles_are_permitted || !tile_file.configured || !tile_file.rows[tile] || tile_file.row_bytes[tile] % 4) abort();
  return tile_file.data[tile];
}

EMULATED void tile_zero(int tile) { memset(tile_rows(tile), 0, sizeof tile_file.data[0]); }

EMULATED void tile_load(int tile, const void* from, long stride) {
  tile_zero(tile);
  for (int row = 0; row < tile_file.rows[tile]; row++)
    memcpy(tile_file.data[tile] + row, static_cast<const char*>(from) + row * stride, tile_file.row_bytes[tile]);
}

EMULATED void tile_store(int tile, void* to, long stride) {
  Lanes* rows = tile_rows(tile);
  for (int row = 0; row < tile_file.rows[tile]; row++) memcpy(static_cast<char*>(to) + row * stride, rows + row, tile_file.row_bytes[tile]);
}

EMULATED void check_shapes(int sums, int left, int right) {
  auto& [configured, rows, row_bytes, data] = tile_file;
  if (sums == left || sums == right || left == right) abort();
  if (rows[sums] != rows[left] || row_bytes[sums] != row_bytes[right] || row_bytes[left] != 4 * rows[right]) abort();
}

EMULATED void tile_dpbssd(int sums, int left, int right) {
  check_shapes(sums, left, right);
  Lanes *c = tile_rows(sums), *a = tile_rows(left), *b = tile_rows(right);
  for (int m = 0; m < tile_file.rows[sums]; m++) {
    int32_t products[64] = {};
    for (int k = 0; k < tile_file.rows[right]; k++) {
      Lanes quad;
      for (int n = 0; n < 16; n++) quad.u32[n] = a[m].u32[k];
      for (int i = 0; i < 64; i++) products[i] += quad.i8[i] * b[k].i8[i];
    }
    for (int i = 0; i < 64; i++) c[m].u32[i / 4] += products[i];
  }
}

// The even and the odd elements are summed apart, from zero. Subnormal numbers, which it flushes, are not emulated.
EMULATED void tile_dpbf16ps(int sums, int left, int right) {
  check_shapes(sums, left, right);
  Lanes *c = tile_rows(sums), *a = tile_rows(left), *b = tile_rows(right);
  for (int m = 0; m < tile_file.rows[sums]; m++) {
    float even[16] = {}, odd[16] = {};
    for (int k = 0; k < tile_file.rows[right]; k++) {
      uint32_t pair = a[m].u32[k];
      for (int n = 0; n < 16; n++) {
        even[n] = __builtin_fmaf(__builtin_bit_cast(float, pair << 16), __builtin_bit_cast(float, b[k].u32[n] << 16), even[n]);
        odd[n] = __builtin_fmaf(__builtin_bit_cast(float, pair & 0xffff0000), __builtin_bit_cast(float, b[k].u32[n] & 0xffff0000), odd[n]);
      }
    }
    for (int n = 0; n < 16; n++) c[m].f32[n] += even[n] + odd[n];
  }
}

}  // namespace

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbf16ps
#define _tile_loadconfig ::tile_loadconfig
#define _tile_release ::tile_release
#define _tile_zero ::tile_zero
#define _tile_loadd ::tile_load
#define _tile_stored ::tile_store
#define _tile_dpbssd ::tile_dpbssd
#define _tile_dpbf16ps ::tile_dpbf16ps
