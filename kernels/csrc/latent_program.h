// Appends the ops of latent attention and its sparse indexer to a Program. shardline_kernels/latent.py defines them.
#pragma once

#include "latent_kernels.h"
#include "program.h"

namespace shardline {

// This mirrors `Rotation` in latent.py.
struct Rotation {
  const float* angles;  // [tables, positions, rotary_dim]
  int tables, positions, rotary_dim, first;
  bool interleaved;
};

// This mirrors `LatentNorm` in latent.py. Without a bias it is an RMSNorm.
struct LatentNorm {
  std::vector<float> weight, bias;
  float eps;
};

// It must live as long as the program runs. Picks are int32 in a buffer of floats.
class LatentProgram {
 public:
  explicit LatentProgram(Program& program) : program_(program), kernels_(*program.kernels_.latent) {}

  void rotate_heads(Rows x, int heads, const Rotation& rotation);
  void store_latent(Rows x, int first, const LatentNorm& norm, const Rotation& rotation, const LatentCache& cache);
  void store_rows(Rows x, int first, const LatentCache& cache, bool ahead);
  void load_rows(const LatentCache& cache, int first, Rows out);
  void head_linear(Rows x, const Matrix& matrix, int heads, Rows out);
  void pick_positions(Rows q, Rows weights, const LatentCache& cache, Rows out);
  void attention(Rows absorbed, Rows q, int heads, const LatentCache& cache, float scale, const Rows* picks, Rows out);

 private:
  // Some consecutive (token, head) pairs of one sequence, or for the indexer one token.
  struct QueryTile {
    int sequence, first, count;  // `first` counts from the batch's first row and head
    int length;                  // the vectors that its last query sees
    ptrdiff_t shared;            // where its pieces' results lie in `shared_`, or -1 if one task takes it whole
  };
  struct Task {
    int tile, first, end;  // of the context
    size_t shared;         // where the first piece's result goes
  };
  // How one batch is cut into tasks, for all the ops that have one shape.
  struct Schedule {
    std::vector<QueryTile> tiles;
    std::vector<Task> tasks;
    std::vector<int> split;  // the tiles that several tasks share
  };
  // The heads, which are 0 for the indexer, then the rank and the most vectors that a row sees.
  using Shape = std::tuple<int, int, int>;

  void use(const Rotation& rotation, int width);
  void use(const LatentCache& cache, std::initializer_list<Rows> buffers);
  int sequence_of(int row) const;
  size_t slot_of(int row) const;
  void rotate(const Rotation& rotation, int row, float* head) const;
  std::function<int()> scheduled(Shape shape);
  void cut_tiles(Shape shape, Schedule& schedule) const;
  void cut_tasks(Shape shape, Schedule& schedule);

  Program& program_;
  const LatentKernels& kernels_;
  std::map<Shape, Schedule> schedules_;
  std::vector<CacheLine> shared_;  // the results that the running op's tasks pass to its second stage
};

}  // namespace shardline
