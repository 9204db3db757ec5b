// The interface between the test driver, in C, and the CPU build of the kernels, in C++.
#include <stdbool.h>
#include <stddef.h>

typedef struct {
  const char* name;
  // Copies the values that `parameters` points to into `storage`. Returns false if `capacity` bytes are too few.
  bool (*copy_parameters)(void** parameters, void* storage, size_t capacity);
  // Returns false if some threads wait at a barrier that the others never reach.
  bool (*run)(const unsigned grid[2], unsigned threads, void* storage);
} KernelEntry;

extern const KernelEntry kernel_table[];  // ends with a null name
