// Matmuls in AMX's tile registers. They take the avx512_bf16 build's activations, and leave it every other format.
//
// A group of a panel is already laid out as a tile of weights. Activations are copied into tiles of 16 rows at each call.
//
// Summation order. An integer tile gives one group's exact sums, which are scaled as in formats.h, so few rows can take
// the vector kernels and keep their bits. A bfloat16 tile rounds in its own way, so it takes any number of rows. It adds
// groups in ascending order, and each row by itself.
#include "../instruction_sets.h"
#include "operands.h"

namespace shardline {
namespace {

constexpr int HEIGHT = 16;       // of a tile of activations or sums
constexpr int LEAST_ROWS = 8;    // of integers. A tile's latency is that of about so many rows of VNNI
constexpr int BAND_TILES = 4;    // whose integer rows share each group of weights
constexpr int N = STRIP / PANEL;

// Tiles 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights. Other libraries change a thread's shapes.
class Tiles {
 public:
  explicit Tiles(int group_bytes) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int tile = 0; tile < 8; tile++) {
      shapes.row_bytes[tile] = tile == 4 || tile == 5 ? group_bytes : LINE;
      shapes.rows[tile] = tile >= 6 ? group_bytes / 4 : HEIGHT;
    }
    publish(&shapes);
    _tile_loadconfig(&shapes);
    publish(&shapes);
  }
  ~Tiles() { _tile_release(); }

  // GCC's intrinsics do not tell it which memory they read. This keeps stores on their side of such a read.
  static INLINE void publish(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

  static INLINE void zero_sums() { _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3); }

  template <class Vector>
  static INLINE void store_sums(Vector (&out)[4][HEIGHT]) {
    _tile_stored(0, out[0], LINE); _tile_stored(1, out[1], LINE); _tile_stored(2, out[2], LINE); _tile_stored(3, out[3], LINE);
    publish(out);
  }
};

// One group of the activations of HEIGHT rows. Rows past the last are zeros.
struct alignas(64) IntegerRows {
  int8_t x[HEIGHT][GROUP];
  float scales[HEIGHT];
};
struct alignas(64) BFloatRows {
  uint16_t x[HEIGHT][GROUP];
};

// Returns the activations as [tile, group].
template <class P, class Rows>
const Rows* gather(const Matrix& m, const uint8_t* prepared, int rows) {
  int tiles = (rows + HEIGHT - 1) / HEIGHT;
  Rows* out = thread_memory<Rows>(size_t(tiles) * m.groups);
  static constexpr typename P::Group ZEROS{};
  for (int row = 0; row < tiles * HEIGHT; row++) {
    auto* from = row < rows ? prepared_row<P>(m, prepared, TILE_ROWS * m.groups * sizeof ZEROS, row) : &ZEROS;
    Rows* to = out + size_t(row / HEIGHT) * m.groups;
    for (int g = 0; g < m.groups; g++, from += row < rows ? P::ROWS : 0) {
      __builtin_memcpy(to[g].x[row % HEIGHT], from->x, sizeof from->x);
      if constexpr (P::SCALING != UNSCALED) to[g].scales[row % HEIGHT] = from->scale;
    }
  }
  Tiles::publish(out);
  return out;
}

// One group's exact sums for a tile of rows. They are scaled a turn later, when the tiles' stores have finished.
struct Totals {
  Ints totals[N][HEIGHT];
  Floats weight_scales[N];
  const float* row_scales;
  Floats (*sums)[N];
  int rows = 0;

  INLINE void add_to_sums() const {
    for (int r = 0; r < rows; r++)
      UNROLL for (int n = 0; n < N; n++) sums[r][n] = fma(to_floats(totals[n][r]), weight_scales[n] * row_scales[r], sums[r][n]);
  }
};

// Computes one strip for at most BAND_TILES tiles of rows.
template <class P>
void integer_strip(const Matrix& m, const IntegerRows* x, int rows, int strip, float* out) {
  Floats sums[BAND_TILES * HEIGHT][N];
  __builtin_memset(sums, 0, rows * sizeof sums[0]);
  Weights w = weights_of<P>(m, strip, strips_of(m));
  PanelScales<P> scales(m, strip);
  Totals turns[2];
  int turn = 0;
  for (int g = 0; g < m.groups; g++, w.data += P::LINES * LINE) {
    scales.template find<N>(g, w);
    UNROLL for (int line = 0; line < P::LINES; line++) w.fetch<HEIGHT, N>(line);
    const uint8_t* weights = w.data;
    size_t panel_bytes = w.panel_bytes;
    Ints unpacked[N][GROUP / 4];
    if constexpr (P::BITS < 8) {
      UNROLL for (int n = 0; n < N; n++) UNROLL for (int quad = 0; quad < GROUP / 4; quad++) unpacked[n][quad] = P::signed_quad(w, quad, n);
      weights = reinterpret_cast<const uint8_t*>(unpacked), panel_bytes = sizeof unpacked[0];
      Tiles::publish(unpacked);
    }
    for (int top = 0; top < rows; top += HEIGHT, turn ^= 1) {
      const IntegerRows& own = x[size_t(top / HEIGHT) * m.groups + g];
      _tile_loadd(4, own.x, GROUP);
      Tiles::zero_sums();
      _tile_loadd(6, weights, LINE); _tile_dpbssd(0, 4, 6);
      _tile_loadd(7, weights + panel_bytes, LINE); _tile_dpbssd(1, 4, 7);
      _tile_loadd(6, weights + 2 * panel_bytes, LINE); _tile_dpbssd(2, 4, 6);
      _tile_loadd(7, weights + 3 * panel_bytes, LINE); _tile_dpbssd(3, 4, 7);
      turns[turn ^ 1].add_to_sums();
      Totals& fresh = turns[turn];
      Tiles::store_sums(fresh.totals);
      UNROLL for (int n = 0; n < N; n++) fresh.weight_scales[n] = w.number<P::SCALE>(w.scales, 0, n);
      fresh.row_scales = own.scales, fresh.sums = sums + top, fresh.rows = smaller(HEIGHT, rows - top);
    }
  }
  turns[turn ^ 1].add_to_sums();
  for (int r = 0; r < rows; r++) UNROLL for (int n = 0; n < N; n++) write_sum(m, strip, strips_of(m), n, sums[r][n], out + size_t(r) * m.rows);
}

// Computes one tile of rows by a whole strip, or two by half of one.
template <int TILES>
void bfloat_tiles(const Matrix& m, const BFloatRows* x, int rows, int panel, float* out) {
  constexpr int PANELS = N / TILES;
  Weights w = weights_of<BFloat16>(m, panel, strips_of(m));
  Tiles::zero_sums();
  for (int g = 0; g < m.groups; g++, w.data += BFloat16::LINES * LINE) {
    UNROLL for (int line = 0; line < BFloat16::LINES; line++) w.fetch<HEIGHT, PANELS>(line);
    _tile_loadd(4, x[g].x, LINE);
    _tile_loadd(6, w.data, LINE); _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, w.data + w.panel_bytes, LINE); _tile_dpbf16ps(1, 4, 7);
    if constexpr (TILES == 2) {
      _tile_loadd(5, x[m.groups + g].x, LINE); _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
    } else {
      _tile_loadd(6, w.data + 2 * w.panel_bytes, LINE); _tile_dpbf16ps(2, 4, 6);
      _tile_loadd(7, w.data + 3 * w.panel_bytes, LINE); _tile_dpbf16ps(3, 4, 7);
    }
  }
  Floats sums[4][HEIGHT];
  Tiles::store_sums(sums);
  for (int r = 0; r < smaller(rows, TILES * HEIGHT); r++)
    UNROLL for (int n = 0; n < PANELS; n++)
      write_sum(m, panel, strips_of(m), n, sums[r / HEIGHT * PANELS + n][r % HEIGHT], out + size_t(r) * m.rows);
}

void multiply_bfloats(const Matrix& m, const uint8_t* prepared, int rows, int first_strip, int end_strip, float* out) {
  const BFloatRows* x = gather<BFloat16, BFloatRows>(m, prepared, rows);
  Tiles tiles(sizeof x->x[0]);
  for (int strip = first_strip; strip < end_strip; strip++) {
    for (int top = 0; top < rows; top += 2 * HEIGHT) {
      const BFloatRows* own = x + size_t(top / HEIGHT) * m.groups;
      float* results = out + size_t(top) * m.rows;
      if (rows - top <= HEIGHT)
        bfloat_tiles<1>(m, own, rows - top, strip, results);
      else
        for (int half = 0; half < 2; half++) bfloat_tiles<2>(m, own, rows - top, 2 * half * strips_of(m) + strip, results);
    }
  }
}

void multiply(const Matrix& m, const uint8_t* prepared, int rows, int first_strip, int end_strip, float* out) {
  if (m.format == Format::bf16) return multiply_bfloats(m, prepared, rows, first_strip, end_strip, out);
  bool done = rows >= LEAST_ROWS && with_scaled_format(m.format, [&]<class P>(P) {
    const IntegerRows* x = gather<P, IntegerRows>(m, prepared, rows);
    Tiles tiles(GROUP);
    for (int strip = first_strip; strip < end_strip; strip++)
      for (int top = 0; top < rows; top += BAND_TILES * HEIGHT)
        integer_strip<P>(m, x + size_t(top / HEIGHT) * m.groups, smaller(BAND_TILES * HEIGHT, rows - top), strip, out + size_t(top) * m.rows);
  });
  if (!done) avx512_bf16.multiply(m, prepared, rows, first_strip, end_strip, out);
}

double multiply_only(Format format, int rounds) {
  if (format != Format::bf16 && format != Format::int8 && format != Format::int4) return avx512_bf16.multiply_only(format, rounds);
  Tiles tiles(format == Format::bf16 ? 2 * GROUP : GROUP);  // which also zeroes them
  for (int round = 0; round < rounds; round++) {
    if (format == Format::bf16) {
      _tile_dpbf16ps(0, 4, 6); _tile_dpbf16ps(1, 4, 7); _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
    } else {
      _tile_dpbssd(0, 4, 6); _tile_dpbssd(1, 4, 7); _tile_dpbssd(2, 5, 6); _tile_dpbssd(3, 5, 7);
    }
  }
  return 2. * 4 * HEIGHT * PANEL * GROUP * rounds;
}

}  // namespace

extern const Matmuls avx512_amx = {.multiply = multiply, .multiply_only = multiply_only};

}  // namespace shardline
