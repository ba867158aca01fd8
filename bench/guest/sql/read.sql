-- The least skew that pgbench takes is 1.001, and its 32-bit build refuses that very number.
\set key permute(random_zipfian(0, 9999, 1.0011), 10000) + 1
SELECT * FROM records WHERE key = :key;
