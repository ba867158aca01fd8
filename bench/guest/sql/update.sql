\set key permute(random_zipfian(0, 9999, 1.0011), 10000) + 1
UPDATE records SET field = repeat('y', 100) WHERE key = :key;
