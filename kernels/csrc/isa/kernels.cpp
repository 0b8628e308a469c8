// Compiled once for each instruction set, with KERNELS naming the table.
#include "attention.h"
#include "latent.h"
#include "peaks.h"
#include "matmul.h"
#include "quantize.h"
#include "recurrent.h"
#include "rows.h"

namespace shardline {

extern const Kernels KERNELS = {
    .prepared_bytes = prepared_bytes,
    .prepare = prepare,
    .multiply = multiply,
    .read_row = read_row,
    .quantize = quantize,
    .rotate = rotate,
    .hadamard = hadamard,
    .store_kv = store_kv,
    .attend = attend,
    .merge = merge,
    .convolve = convolve,
    .scan = scan,
    .add_norm = add_norm,
    .add_layer_norm = add_layer_norm,
    .sum_squares = sum_squares,
    .find_activation = find_activation,
    .find_gate = find_gate,
    .softcap = softcap,
    .add_scaled = add_scaled,
    .largest = largest,
    .exponentials = exponentials,
    .race = race,
    .read_memory = read_memory,
    .multiply_only = multiply_only,
    .latent = &latent::TABLE,
};

}  // namespace shardline
