#include "pair.h"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  weft::bare::Main(rank, {argv + 1, argv + argc});
  return MPI_Finalize();
}
