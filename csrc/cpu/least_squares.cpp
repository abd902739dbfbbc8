// Each vector lane holds a different cell. The algebra below is therefore scalar algebra, with no
// shuffle and no idle lane at any number of variables, and even the Cholesky steps run full width.
#include "cpu/least_squares.h"

#include <cmath>
#include <memory>
#include <vector>

#include "cpu/simd.h"
#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace pytsm::least_squares {
namespace {

using simd::Floats;
using simd::kLanes;

constexpr int kTile = simd::kRegisters >= 32 ? 4 : 3;
using Tile = Floats[kTile][kTile];
using Vector = std::vector<Floats>;

// Rows are padded with zeros to whole tiles; an odd stride spreads them over the cache's sets.
struct Matrix {
  Matrix(int64_t rows, int64_t columns)
      : stride(columns | 1), data(new Floats[whole_tiles(rows) * stride]) {
    std::fill((*this)[rows], (*this)[whole_tiles(rows)], Floats{});
  }
  Floats* operator[](int64_t row) const { return data.get() + row * stride; }
  static int64_t whole_tiles(int64_t rows) { return (rows + kTile - 1) / kTile * kTile; }

  int64_t stride;
  std::unique_ptr<Floats[]> data;
};

// tile[i][j] += sign * (row `left` + i) . (row `top` + j), over the first `depth` columns.
template <int kSign>
[[gnu::always_inline]] inline void add_products(Tile& tile, const Matrix& matrix, int64_t left,
                                                int64_t top, int64_t depth) {
  const Floats *a = matrix[left], *b = matrix[top];
  for (int64_t k = 0; k < depth; ++k) {
    for (int i = 0; i < kTile; ++i) {
      for (int j = 0; j < kTile; ++j) {
        const Floats product = a[i * matrix.stride + k] * b[j * matrix.stride + k];
        tile[i][j] = kSign > 0 ? tile[i][j] + product : tile[i][j] - product;
      }
    }
  }
}

Floats inverse_sqrt(Floats value) {
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = std::sqrt(value[lane]);
  return 1.f / value;
}

// One thread's workspace for one vector of cells.
class Solver {
 public:
  explicit Solver(const Problem& problem)
      : p_(problem),
        dual_(p_.variables > p_.width),
        order_(p_.order()),
        depth_(std::max(p_.variables, p_.width)),
        basis_(order_, depth_),
        factor_(Matrix::whole_tiles(order_), Matrix::whole_tiles(order_)),
        variable_stride_(dual_ ? 1 : basis_.stride),
        unit_stride_(dual_ ? basis_.stride : 1),
        x_(p_.variables),
        coefficients_(p_.variables),
        adjoint_(p_.variables),
        per_variable_(p_.variables),
        residual_(p_.width),
        upstream_(p_.width),
        per_unit_(p_.width) {}

  void forward(int64_t first, const Solution& out) {
    select(first);
    factorise();
    if (out.factors) {
      for_each_factor_entry(
          [&](Floats& entry, int64_t at) { simd::store_first(out.factors + at, entry, count_); });
    }
    regress();
    combine(coefficients_, per_unit_);
    scatter(coefficients_, out.coefficients);
    scatter(per_unit_, out.fitted);
  }

  // Both forms end in dL/dR[f] = coefficients[f] * upstream + adjoint[f] * residual.
  // `sums` is [variables, width, 2]: each lane's share of the weight and bias gradients.
  void backward(int64_t first, const Gradients& grad, Floats* sums) {
    select(first);
    for_each_factor_entry(
        [&](Floats& entry, int64_t at) { entry = simd::load_first(grad.factors + at, count_); });
    regress();
    gather(grad.fitted, upstream_);
    gather(grad.coefficients, per_variable_);
    correlate(upstream_, adjoint_);
    for (int64_t f = 0; f < p_.variables; ++f) adjoint_[f] += per_variable_[f];
    if (dual_) {
      combine(adjoint_, per_unit_);
      solve(per_unit_);
      correlate(per_unit_, per_variable_);
      subtract(per_variable_, adjoint_);
    } else {
      combine(coefficients_, per_unit_);
      subtract(per_unit_, residual_);
      solve(adjoint_);
      combine(adjoint_, per_unit_);
    }
    subtract(per_unit_, upstream_);
    scatter(per_unit_, grad.states);
    differentiate_basis(sums);
    scatter(per_variable_, grad.x);
  }

 private:
  // Reads the cells from `first` on and builds their R.
  void select(int64_t first) {
    first_ = first;
    count_ = std::min<int64_t>(kLanes, p_.cells - first);
    gather(p_.x, x_);
    gather(p_.states, residual_);
    const int64_t width = p_.width, stride = unit_stride_;
    for (int64_t f = 0; f < p_.variables; ++f) {
      const Floats x = x_[f];
      const float *weight = p_.weight + f * width, *bias = p_.bias + f * width;
      Floats* row = basis_[0] + f * variable_stride_;
#pragma GCC unroll 4
      for (int64_t j = 0; j < width; ++j) {
        row[j * stride] = x == x ? simd::tanh(x * weight[j] + bias[j]) : Floats{};
      }
    }
  }

  // Cholesky factor of the Gram matrix plus the penalty, with reciprocals on its diagonal. Each
  // tile of the Gram matrix is formed and eliminated in registers.
  void factorise() {
    const Floats penalty = simd::splat(p_.penalty);
    for (int64_t left = 0; left < order_; left += kTile) {
      for (int64_t top = 0; top <= left; top += kTile) {
        Tile tile = {};
        add_products<+1>(tile, basis_, left, top, depth_);
        add_products<-1>(tile, factor_, left, top, top);
#pragma GCC unroll 4
        for (int j = 0; j < kTile; ++j) {
          Floats* pivot_row = factor_[top + j] + top;
#pragma GCC unroll 4
          for (int i = 0; i < kTile; ++i) {
            if (left == top && i < j) continue;
            Floats* row = factor_[left + i] + top;
            Floats entry = tile[i][j];
            for (int k = 0; k < j; ++k) entry -= row[k] * pivot_row[k];
            // Only rounding can take a pivot below the penalty.
            row[j] = row == pivot_row ? inverse_sqrt(simd::max(Floats{}, entry) + penalty)
                                      : entry * pivot_row[j];
          }
        }
      }
    }
  }

  template <class Visit>
  void for_each_factor_entry(Visit visit) {
    int64_t at = first_ * p_.factor_size();
    for (int64_t i = 0; i < order_; ++i) {
      for (int64_t j = 0; j <= i; ++j, at += count_) visit(factor_[i][j], at);
    }
  }

  void solve(Vector& v) const {
    for (int64_t i = 0; i < order_; ++i) {
      const Floats* row = factor_[i];
      Floats entry = v[i];
      for (int64_t k = 0; k < i; ++k) entry -= row[k] * v[k];
      v[i] = entry * row[i];
    }
    for (int64_t i = order_ - 1; i >= 0; --i) {
      const Floats* row = factor_[i];
      const Floats entry = v[i] *= row[i];
      for (int64_t k = 0; k < i; ++k) v[k] -= row[k] * entry;
    }
  }

  // Finds the coefficients of the states in `residual_`. The dual form leaves there the residual
  // over the penalty, which it solves for; the primal form leaves the states.
  void regress() {
    if (dual_) solve(residual_);
    correlate(residual_, coefficients_);
    if (!dual_) solve(coefficients_);
  }

  // Adds to `sums`, and leaves the gradient of x in `per_variable_`.
  void differentiate_basis(Floats* __restrict sums) {
    const int64_t width = p_.width, stride = unit_stride_;
    const Floats *upstream = upstream_.data(), *residual = residual_.data();
    for (int64_t f = 0; f < p_.variables; ++f) {
      const auto seen = x_[f] == x_[f];
      const Floats x = seen ? x_[f] : Floats{}, adjoint = seen ? adjoint_[f] : Floats{};
      const Floats coefficient = coefficients_[f], *row = basis_[0] + f * variable_stride_;
      const float* weight = p_.weight + f * width;
      Floats grad_x{};
      for (int64_t j = 0; j < width; ++j, sums += 2) {
        const Floats r = row[j * stride];
        const Floats grad = (coefficient * upstream[j] + adjoint * residual[j]) * (1.f - r * r);
        sums[0] += grad * x;
        sums[1] += grad;
        grad_x += grad * weight[j];
      }
      per_variable_[f] = grad_x;
    }
  }

  void correlate(const Vector& units, Vector& variables) const {
    dual_ ? times_transposed(units, variables) : times(units, variables);
  }
  void combine(const Vector& variables, Vector& units) const {
    dual_ ? times(variables, units) : times_transposed(variables, units);
  }

  void times(const Vector& in, Vector& out) const {
    for (int64_t top = 0; top < order_; top += kTile) {
      Floats totals[kTile] = {};
      for (int64_t k = 0; k < depth_; ++k) {
        for (int i = 0; i < kTile; ++i) totals[i] += basis_[top + i][k] * in[k];
      }
      for (int i = 0; i < kTile; ++i) {
        if (top + i < order_) out[top + i] = totals[i];
      }
    }
  }

  void times_transposed(const Vector& in, Vector& out) const {
    std::fill(out.begin(), out.end(), Floats{});
    Floats* __restrict totals = out.data();
    for (int64_t top = 0; top < order_; top += kTile) {
      Floats scales[kTile];
      for (int i = 0; i < kTile; ++i) scales[i] = top + i < order_ ? in[top + i] : Floats{};
      const Floats* rows = basis_[top];
      for (int64_t k = 0, stride = basis_.stride, depth = depth_; k < depth; ++k) {
        Floats total = totals[k];
        for (int i = 0; i < kTile; ++i) total += rows[i * stride + k] * scales[i];
        totals[k] = total;
      }
    }
  }

  static void subtract(const Vector& amount, Vector& from) {
    for (size_t k = 0; k < from.size(); ++k) from[k] -= amount[k];
  }

  // Between [cells, size] in memory and one cell a lane. Lanes past the last cell hold zeros.
  void gather(const float* from, Vector& to) const {
    const int64_t size = to.size();
    if (count_ < kLanes) std::fill(to.begin(), to.end(), Floats{});
    float* lanes = reinterpret_cast<float*>(to.data());
    for (int64_t lane = 0; lane < count_; ++lane) {
      const float* cell = from + (first_ + lane) * size;
      for (int64_t k = 0; k < size; ++k) lanes[k * kLanes + lane] = cell[k];
    }
  }

  void scatter(const Vector& from, float* to) const {
    const int64_t size = from.size();
    const float* lanes = reinterpret_cast<const float*>(from.data());
    for (int64_t lane = 0; lane < count_; ++lane) {
      float* cell = to + (first_ + lane) * size;
      for (int64_t k = 0; k < size; ++k) cell[k] = lanes[k * kLanes + lane];
    }
  }

  const Problem p_;
  const bool dual_;  // more variables than units: solve (R'R + penalty) over the units
  const int64_t order_, depth_;
  Matrix basis_;  // [order, depth]: R, or R' in the dual form
  Matrix factor_;
  const int64_t variable_stride_, unit_stride_;
  Vector x_, coefficients_, adjoint_, per_variable_;  // [variables]
  Vector residual_, upstream_, per_unit_;             // [width]
  int64_t first_ = 0, count_ = 0;
};

// One solver for each thread. Each takes fixed cells, so that the gradients' sums repeat to the
// bit.
std::vector<Solver> make_solvers(const Problem& problem, int threads) {
  const int64_t vectors = (problem.cells + kLanes - 1) / kLanes;
  std::vector<Solver> solvers;
  do {
    solvers.emplace_back(problem);
  } while (std::ssize(solvers) < std::min<int64_t>(threads, vectors));
  return solvers;
}

}  // namespace

void forward(const Problem& problem, const Solution& solution, int threads) {
  auto solvers = make_solvers(problem, threads);
  const int64_t parts = solvers.size();
  parallel_for(parts, threads, [&](int64_t part) {
    [[maybe_unused]] const FlushDenormals flush;
    for (int64_t first = part * kLanes; first < problem.cells; first += parts * kLanes) {
      solvers[part].forward(first, solution);
    }
  });
}

void backward(const Problem& problem, const Gradients& gradients, int threads) {
  auto solvers = make_solvers(problem, threads);
  const int64_t parts = solvers.size(), entries = problem.variables * problem.width;
  std::vector<std::unique_ptr<Floats[]>> sums(parts);
  for (auto& part : sums) part.reset(new Floats[2 * entries]);
  parallel_for(parts, threads, [&](int64_t part) {
    [[maybe_unused]] const FlushDenormals flush;
    std::fill_n(sums[part].get(), 2 * entries, Floats{});
    for (int64_t first = part * kLanes; first < problem.cells; first += parts * kLanes) {
      solvers[part].backward(first, gradients, sums[part].get());
    }
  });
  const auto add_up = [&](int64_t entry) {
    Floats weight{}, bias{};
    for (int64_t part = 0; part < parts; ++part) {
      weight += sums[part][2 * entry];
      bias += sums[part][2 * entry + 1];
    }
    gradients.weight[entry] = simd::sum(weight);
    gradients.bias[entry] = simd::sum(bias);
  };
  parallel_for(entries, parts > 1 ? threads : 1, add_up, /*chunk=*/1024);
}

}  // namespace pytsm::least_squares
