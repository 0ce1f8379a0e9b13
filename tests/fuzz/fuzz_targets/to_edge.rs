#![cfg_attr(fuzzing, no_main)]

deltafan_fuzz::program!(to_edge);
