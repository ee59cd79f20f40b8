# Sets isa_sources.
# Only an ISA's own file gets its flags, so one binary serves every CPU of its family.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(isa_sources src/backend/cpu/x86/avx2.c src/backend/cpu/x86/avx512.c
    src/backend/cpu/x86/avxvnni.c src/backend/cpu/x86/amx.c)
  set_source_files_properties(src/backend/cpu/x86/avx2.c PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma)
  set_source_files_properties(src/backend/cpu/x86/avx512.c PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(src/backend/cpu/x86/amx.c PROPERTIES
    COMPILE_OPTIONS "${avx512};-mavx512bf16")
  set_source_files_properties(src/backend/cpu/x86/avxvnni.c PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-mavxvnni")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(isa_sources src/backend/cpu/arm/neon.c src/backend/cpu/arm/i8mm.c)
  # GCC's first scheduling pass hoists loads until the tiles spill.
  set(keep_order $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  set_source_files_properties(src/backend/cpu/arm/neon.c PROPERTIES
    COMPILE_OPTIONS "-march=armv8.2-a+dotprod;${keep_order}")
  set_source_files_properties(src/backend/cpu/arm/i8mm.c PROPERTIES
    COMPILE_OPTIONS "-march=armv8.2-a+dotprod+i8mm;${keep_order}")
endif()
